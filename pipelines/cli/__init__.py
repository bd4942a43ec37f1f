"""The `fedweave` command."""
