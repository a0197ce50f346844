"""The scheduler: a state machine from events and the time to commands. It does no I/O."""
