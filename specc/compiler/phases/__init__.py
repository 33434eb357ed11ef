"""The steps that `pipeline.py` lists. Each takes a `Compilation` and fills some of its fields."""
