"""GetProvenance and GetProgress: which source rows are in an element, and how many precede a position."""
