"""Scores a run under each protocol, and writes its summary."""
