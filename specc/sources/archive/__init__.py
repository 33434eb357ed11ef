"""Loads `torch.export.save` archives without running code from them."""

from specc.sources.archive.reader import load_archive

__all__ = ["load_archive"]
