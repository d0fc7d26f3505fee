"""Training, at a site."""
