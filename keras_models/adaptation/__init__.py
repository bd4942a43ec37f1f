"""Adapts a shared model's predictions to one unlabelled client."""
