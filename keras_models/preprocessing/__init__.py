"""Turns raw inputs into the numeric rows that a model takes."""
