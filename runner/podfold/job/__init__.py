"""The definition of a job: its steps, and the bundling, loading and validation of its code."""
