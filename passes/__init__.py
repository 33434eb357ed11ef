"""Graph rewrites, one a file, and the pipelines that order them."""
