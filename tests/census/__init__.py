"""A tiny instance of every decoder type in transformers, compiled and compared with the untouched model."""
