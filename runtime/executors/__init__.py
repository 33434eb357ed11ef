"""What runs a round on a CPU or a GPU."""
