"""`train` without a method: it chooses a run's options on validation data."""
