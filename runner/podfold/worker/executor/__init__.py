"""Executors: the processes that run task attempts, one in each slot of a worker."""
