"""The default GPU back end: Triton source for each different call, compiled to cubins ahead of time."""
