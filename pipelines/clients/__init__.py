"""The only code that opens a client's rows or state, and only inside that client's work."""
