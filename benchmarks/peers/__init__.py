"""The same work, done by other frameworks. Each module prints its figures as its last line, in JSON."""
