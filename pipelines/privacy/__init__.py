"""Runs with differential privacy for each client. docs/privacy.md states the guarantee."""
