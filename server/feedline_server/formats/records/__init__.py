"""Files that are a sequence of records."""
