"""Federated computations that measure something and train nothing."""
