"""The round of pFedMoE and its baselines, whose clients keep private models."""
