"""Instruments for looking at layouts and models."""
