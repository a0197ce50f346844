"""Calling user-defined functions."""
