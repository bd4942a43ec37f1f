"""Builds a run's method, and drives its rounds on any `Federation`."""
