"""The cache operator."""
