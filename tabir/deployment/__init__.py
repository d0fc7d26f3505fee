"""Each party as a process of its own, and the identities by which they know each other."""
