"""Each fast path is taken where it should be, and changes no result. How fast it is belongs to `benchmarks/`."""
