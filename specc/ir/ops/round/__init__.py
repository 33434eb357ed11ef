"""Ops that sample, accept and draft."""
