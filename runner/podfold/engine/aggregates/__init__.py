"""The implementations of the aggregates. `registry` describes how to add one."""
