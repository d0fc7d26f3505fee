"""What the coordinator and the sites share: the job, tensors, data, noise and accounting, secure aggregation."""
