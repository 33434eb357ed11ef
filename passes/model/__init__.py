"""Rewrites of one model's graph."""
