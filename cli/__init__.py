"""The `polyvlm` command."""
