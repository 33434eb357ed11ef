"""Rewrites that see the whole round."""
