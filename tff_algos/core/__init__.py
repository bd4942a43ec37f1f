"""The values that pass through a round, and the tools for tracing one."""
