"""From files to an incremental graph: reading, capture and translation."""
