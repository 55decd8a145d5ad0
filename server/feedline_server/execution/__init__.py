"""Cursors and scans: the state of a running stream."""
