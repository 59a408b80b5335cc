"""SmolVLM's processor."""
