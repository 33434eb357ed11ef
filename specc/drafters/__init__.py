"""Drafters, and the one protocol that the compiler knows them by."""
