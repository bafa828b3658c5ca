"""Giving examples concept graphs, by rule or by a teacher model."""
