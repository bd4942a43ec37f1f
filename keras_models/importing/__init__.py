"""Brings in users' own models, from a Keras config or a function."""
