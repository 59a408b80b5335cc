"""The optimizations, one to a file. `registry.py` names and applies them."""
