"""The mix operator."""
