"""Decides which client and which split gets each row."""
