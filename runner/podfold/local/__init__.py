"""A local run: the coordinator and the workers of a cluster run, under a process supervisor."""
