"""`compare` and `sweep`: many runs, and the intervals of their figures."""
