"""The charts of reports, drawn with Matplotlib."""
