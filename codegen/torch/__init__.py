"""The reference back end: each op's torch definition, run one by one. Its BLAS is not batch-invariant."""
