"""Ops that a model is made of."""
