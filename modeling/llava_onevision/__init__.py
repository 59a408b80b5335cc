"""LLaVA-OneVision's model."""
