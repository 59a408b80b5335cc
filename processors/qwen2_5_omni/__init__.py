"""Qwen2.5-Omni's processor."""
