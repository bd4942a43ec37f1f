"""`tff.aggregators` factories, each usable alone."""

import tff_algos.runtime  # noqa: F401  (keeps TFF quiet at exit)
