"""LLaVA-OneVision's processor."""
