"""The stages that take a trained run to production."""
