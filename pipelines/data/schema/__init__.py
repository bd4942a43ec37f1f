"""Decides what a table's columns hold, and parses their cells."""
