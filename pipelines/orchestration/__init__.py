"""Chains the stages: `run` for a pipeline file, and `demo`."""
