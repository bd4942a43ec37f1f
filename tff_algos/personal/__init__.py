"""What pFedMoE and its baselines share: clients that keep private models of their own."""
