"""The inference models that evaluation and export share."""
