"""Errors, options and import hooks for every package. Nothing here imports TensorFlow."""
