"""Privacy attacks on what a job releases, and their scoring. They are for auditing one's own records."""
