"""The controller of CronMapReduceJob."""
