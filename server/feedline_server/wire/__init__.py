"""Encoding blocks as frames and messages."""
