"""Audits synthetic images, with the attacks that a table gets and with measures of their own."""
