"""What an operator can see of a process while it runs: its status file, and Prometheus metrics."""
