"""Blesses an export, pushes it to serving, and records its lineage."""
