"""Readers of drafters as they are published. None runs a checkpoint's Python."""
