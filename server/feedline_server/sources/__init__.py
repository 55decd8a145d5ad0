"""The source nodes. The readers of their file formats are in `formats`."""
