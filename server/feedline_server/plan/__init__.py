"""The base classes of plan nodes, and their properties."""
