"""Builds a model from its name or its stored spec."""
