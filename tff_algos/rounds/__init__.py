"""Builds every federated computation that reaches clients: a `Round` trains, and a query asks."""
