"""What the commands other than `compile`, `run` and `serve` do."""
