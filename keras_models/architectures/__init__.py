"""Builds a model from its name or its stored spec. Start reading at `spec.py`."""
