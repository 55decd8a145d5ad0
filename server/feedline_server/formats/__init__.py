"""Decoders of file formats. Sources import them on first use, since their libraries are slow to load."""
