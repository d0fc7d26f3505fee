"""What the commands do that one party runs on its own files."""
