"""Writes text with a next-token model."""
