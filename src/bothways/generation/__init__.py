"""Continuing a text, a token or several a pass, as suits the model's method."""
