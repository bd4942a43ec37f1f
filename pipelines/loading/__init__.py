"""Turns a model's name into a model with weights."""
