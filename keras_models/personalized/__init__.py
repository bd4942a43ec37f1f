"""Models of which each client has its own. Start reading at `parts.py`."""
