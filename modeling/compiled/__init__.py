"""Faster decoding for a machine with a compiler. Exports do not include this folder."""
