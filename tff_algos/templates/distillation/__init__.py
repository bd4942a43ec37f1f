"""The round of TAKFL and its baselines, which distil between device prototypes."""
