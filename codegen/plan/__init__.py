"""Placing values in memory, and calls in a launch plan."""
