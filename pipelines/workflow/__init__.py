"""The stages after training, and the demo that chains them all."""
