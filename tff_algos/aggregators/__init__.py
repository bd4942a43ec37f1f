"""`tff.aggregators` factories, each usable alone."""
