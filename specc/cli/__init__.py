"""The `specc` command."""

from specc.cli.app import main

__all__ = ["main"]
