"""`polyvlm serve`. It needs the extra `serve`."""
