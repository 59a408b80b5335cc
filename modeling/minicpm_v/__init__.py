"""MiniCPM-V's model."""
