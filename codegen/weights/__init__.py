"""How weights lie in `weights.bin`."""
