"""The manifests, the admission and the status of a job's pods."""
