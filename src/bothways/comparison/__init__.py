"""Running methods on the same data and budget, and saying how far their differences can be trusted."""
