"""Intern-S1's model."""
