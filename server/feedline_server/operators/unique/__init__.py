"""The unique operator."""
