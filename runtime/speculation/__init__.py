"""How much to draft. None of it can change the output."""
