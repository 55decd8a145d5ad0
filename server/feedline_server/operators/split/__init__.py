"""The split operator."""
