"""File formats: split planning, record readers and part file writers."""
