"""The types and the process classes that every round is made of."""
