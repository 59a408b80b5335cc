"""The processor for chat models that run on transformers' own classes."""
