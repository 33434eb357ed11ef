"""specc: a compiler for speculative decoding."""
