"""The types of specs, messages and stored records. They do no I/O."""
