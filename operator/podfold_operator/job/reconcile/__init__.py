"""The reconcile plan of a job: a pure function of its observed state."""
