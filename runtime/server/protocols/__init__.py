"""Each protocol turns its body into a `Query`, and a job's updates into its own reply."""
