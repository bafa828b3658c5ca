"""Measuring a model: on gaps with known answers, and on running text."""
