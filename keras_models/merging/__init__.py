"""Merges models by their task vectors, without TFF."""
