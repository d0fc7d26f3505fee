"""Private statistics of a table: one round, in which each site sends noised counts and sums."""
