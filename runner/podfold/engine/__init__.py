"""The data path: the execution of one map task or one reduce task."""
