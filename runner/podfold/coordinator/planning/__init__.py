"""Planning of the stages that run a job's steps."""
