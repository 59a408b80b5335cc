"""The `polyvlm` command. A command imports its work when it runs, so that `--help` need not wait for torch."""
