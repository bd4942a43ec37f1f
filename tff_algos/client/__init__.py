"""How a client trains: its context, its simulated faults and the local training loop."""
