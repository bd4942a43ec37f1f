"""The places where a pass over the cohort can run: threads, or a Ray cluster."""
