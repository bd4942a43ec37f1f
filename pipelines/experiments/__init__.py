"""`compare` and `sweep`, which train many runs and judge their scores."""
