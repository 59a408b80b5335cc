"""MiniCPM-V's processor."""
