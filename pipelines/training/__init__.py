"""The training driver, and the run folder that it writes."""
