"""The methods at the heart of fedweave, a package each."""
