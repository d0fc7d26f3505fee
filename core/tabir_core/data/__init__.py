"""What records are, and the public facts about them that all parties share."""
