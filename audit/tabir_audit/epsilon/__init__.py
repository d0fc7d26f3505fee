"""Audits epsilon itself: canaries sent through the real site code give a lower bound, to compare with the claim."""
