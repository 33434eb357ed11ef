"""Looking inside an artifact's round. Like running one, this needs no torch."""
