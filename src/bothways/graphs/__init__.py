"""Concept graphs: which parts of an example cause which."""
