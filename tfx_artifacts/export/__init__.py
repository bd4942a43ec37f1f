"""Writes a predictor as a SavedModel or a TFLite file."""
