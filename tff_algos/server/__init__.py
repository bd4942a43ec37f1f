"""Training on the server's own rows."""
