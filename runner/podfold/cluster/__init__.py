"""Submitting jobs to Kubernetes and watching them."""
