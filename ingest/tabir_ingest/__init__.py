"""Turns files into records: tables, arrays and images, their drafted schemas, and their splits."""
