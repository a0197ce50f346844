"""The controller of MapReduceJob."""
