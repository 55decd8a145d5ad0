"""Profiles a dataset by reading it as an ordinary client."""
