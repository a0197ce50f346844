"""Hadoop Streaming: shell commands as mapper, combiner and reducer."""
