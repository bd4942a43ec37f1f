"""The methods at the heart of fedweave, one a file."""
