"""A federation as a Docker Compose project: a container for each party, which holds only its own key and records."""
