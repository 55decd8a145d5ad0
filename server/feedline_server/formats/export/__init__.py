"""The layout of an export, and its reader."""
