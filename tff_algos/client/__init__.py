"""What runs at a client in a round: its context, its training loop and the checks of its update."""
