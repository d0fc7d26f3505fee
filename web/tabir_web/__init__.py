"""The HTML pages that people read: reports, and what all pages share."""
