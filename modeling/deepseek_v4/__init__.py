"""DeepSeek-V4-Flash-Vision's model."""
