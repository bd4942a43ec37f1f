"""The options that all methods share. Nothing here imports TensorFlow."""
