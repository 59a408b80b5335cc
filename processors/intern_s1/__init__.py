"""Intern-S1's processor."""
