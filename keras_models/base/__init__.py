"""Errors and options that every package uses. Nothing here imports TensorFlow."""
