"""Blocks and columns: the in-memory data model."""
