"""Decoding of the messages and frames that a server sends."""
