"""Faster decoding for a machine with a compiler. Only loading imports this, so no export has it."""
