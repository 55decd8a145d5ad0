"""Persistent state: datasets, commits and key logs, on a key-value store with conditional writes."""
