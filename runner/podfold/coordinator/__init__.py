"""The process that plans a job, schedules its tasks and commits its output."""
