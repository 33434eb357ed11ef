"""`specc train`: distils a target into a drafter. See docs/training.md."""
