"""`predict` and `eval` with a model behind an OpenAI-compatible server."""
