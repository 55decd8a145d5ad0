"""Lines of text, and typed values parsed from text."""
