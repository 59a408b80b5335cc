"""The shared backbone and head, and a model per family."""
