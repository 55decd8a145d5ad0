"""The operators for tables of events, items and time series."""
