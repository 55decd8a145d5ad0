"""The bucket operator."""
