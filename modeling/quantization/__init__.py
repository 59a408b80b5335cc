"""bitsandbytes' 4 and 8 bits for every family."""
