"""What TAKFL and its baselines share: prototypes of different sizes, and distillation."""
