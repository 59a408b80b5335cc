"""The families, and the ways to get a model and its processor."""
