"""Listing, pinning and reading files and objects."""
