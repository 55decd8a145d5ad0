"""`feedline report`: a profile and a sample of a dataset as one HTML page."""
