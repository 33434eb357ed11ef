"""Loads `torch.export.save` archives without running code from them."""

from specc.frontend.sources.archive.reader import load_archive

__all__ = ["load_archive"]
