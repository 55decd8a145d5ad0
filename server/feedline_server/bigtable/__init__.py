"""Reading rows from Bigtable."""
