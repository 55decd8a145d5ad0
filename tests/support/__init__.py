"""Servers, fakes and file writers that several test modules use."""
