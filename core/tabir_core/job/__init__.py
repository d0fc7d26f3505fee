"""The job file: the agreement among the parties."""
