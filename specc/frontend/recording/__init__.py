"""Captures a model without paying again for each layer that repeats.

All of the model's Python runs, on weightless stand-ins of a symbolic length, so nothing is assumed about
which layers are alike. But torch works out the shapes and the decomposition of each distinct call only once.
"""
