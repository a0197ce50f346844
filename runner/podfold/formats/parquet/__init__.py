"""Parquet input and output."""
