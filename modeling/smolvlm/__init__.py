"""SmolVLM's model."""
