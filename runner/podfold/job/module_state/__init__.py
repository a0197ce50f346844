"""Isolation of the state of a job's modules between attempts."""
