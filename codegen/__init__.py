"""Back ends: from a rewritten program to the files of an artifact."""
