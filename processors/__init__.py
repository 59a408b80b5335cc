"""From messages and media to model inputs: the shared processor, and one per family."""
