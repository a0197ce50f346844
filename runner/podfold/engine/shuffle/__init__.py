"""Sorting, combining and merging map output."""
