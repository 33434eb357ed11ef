"""Requests, sequences, pages and rounds."""
