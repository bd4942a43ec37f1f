"""The `Method` base class, and the rounds that several methods share."""
