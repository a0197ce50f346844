"""The checks of a job that run before any task."""
