"""Brings in models that were made elsewhere: published ones, files and users' functions."""
