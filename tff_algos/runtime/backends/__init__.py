"""The back ends whose clients run in other processes: on a Ray cluster, or at real sites."""
