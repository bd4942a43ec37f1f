"""Writes and reads folders, manifests and weights, so that each appears whole or not at all."""
