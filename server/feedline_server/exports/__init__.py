"""Exports: the elements of a dataset as Parquet files, written once and then read in any order."""
