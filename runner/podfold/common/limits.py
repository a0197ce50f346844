"""Size units, and the limits that reject a job before it exhausts a machine. Real jobs are far below them."""

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

# An entire record is in memory, in several copies while it is decoded and mapped.
MAX_RECORD_BYTES = 64 * MIB

# Keys are compared and copied many times, so large data belongs in the value.
MAX_KEY_BYTES = MIB

# The nesting depth of tuples in a key. It is far below the recursion limit of the key encoder.
MAX_KEY_DEPTH = 32

# Counters are sent in every task result, and stored in `_SUCCESS`.
MAX_COUNTERS = 1000
MAX_COUNTER_NAME_CHARS = 200

# The largest integer that RPC messages and the Kubernetes API can represent.
MAX_INTEGER_COUNT = 2**63 - 1

# Part files are numbered with five digits.
MAX_PARTITIONS = 100_000

# Code and side files are sent to every worker in one message.
MAX_BUNDLE_BYTES = 512 * MIB

# If job code reads more files in one process, the run is not resumable. This bounds the journal's size.
MAX_TRACKED_FILES = 10_000
