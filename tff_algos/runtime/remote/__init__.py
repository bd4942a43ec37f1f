"""The same computations on Ray. The server's work stays in the process that calls them."""
