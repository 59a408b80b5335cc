"""Qwen2.5-Omni's model."""
