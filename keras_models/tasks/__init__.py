"""What a model predicts: its target, head, loss, metrics and outputs."""
