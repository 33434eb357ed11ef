"""Triton functions that the generated kernels call. Arguments in capitals are fixed at compile time.

A tile's shape may follow a weight's shape. No sum's order follows the number of rows.
"""
