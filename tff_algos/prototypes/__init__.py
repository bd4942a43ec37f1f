"""What TAKFL and its baselines share: devices in prototypes of different sizes, and distillation."""
