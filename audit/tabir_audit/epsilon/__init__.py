"""An audit of epsilon itself: canaries through the real site code give a lower bound, to hold against the claim."""
