"""The output directory: its lease, journal, commit and clean-up. Every operation blocks on a `Store`."""
