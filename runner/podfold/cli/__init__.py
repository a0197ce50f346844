"""The `podfold` command line, and the entry point of job pods."""
