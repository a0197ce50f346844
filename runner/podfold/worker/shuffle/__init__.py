"""Serving and fetching map output."""
