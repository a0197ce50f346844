"""The Kubernetes operator: the controllers of MapReduceJob and CronMapReduceJob."""
