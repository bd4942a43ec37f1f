"""Moved to `rare_values`."""

from pipelines.sites.rare_values import RARE

__all__ = ["RARE"]
