"""Filling and scoring: searches over one memoised tree of next-token probabilities."""
