"""What may watch the driver between passes."""
