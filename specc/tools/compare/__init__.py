"""`specc compare`: variants of one target, built together and timed in turns."""
