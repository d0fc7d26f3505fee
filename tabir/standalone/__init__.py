"""What one party does with its own files, with no federation."""
