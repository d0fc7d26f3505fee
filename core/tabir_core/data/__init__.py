"""The interface to a site's records, and the public facts about them that all parties share."""
