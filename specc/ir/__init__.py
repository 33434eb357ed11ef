"""The IR: FX graphs over flat rows, one weight table and declared state."""
