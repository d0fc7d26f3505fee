"""One party as a process: its folder, its connection, its status and its certificates."""
