"""What the server computes on its own rows: pretraining, distillation and searches."""
