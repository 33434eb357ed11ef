"""Turns what the user names as a model (a Hub id, a folder, a file or an object) into a `Source`."""
