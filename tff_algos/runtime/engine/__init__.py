"""Interprets a TFF computation as passes over the cohort."""
