"""The tokenize operator."""
