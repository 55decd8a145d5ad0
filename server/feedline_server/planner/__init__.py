"""Builds, fingerprints and optimizes the plan of a spec."""
