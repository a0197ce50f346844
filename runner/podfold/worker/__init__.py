"""The worker: a server that runs task attempts in executor processes and serves their map output."""
