"""How contributions become a sum: the hook, and the methods built on it."""
