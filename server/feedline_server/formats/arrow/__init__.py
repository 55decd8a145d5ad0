"""Arrow IPC files, and the conversion of Arrow data to columns."""
