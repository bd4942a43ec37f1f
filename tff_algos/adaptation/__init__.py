"""Fits `--adapt` after training: the clients' statistics, then how much of each correction."""
