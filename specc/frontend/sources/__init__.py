"""Turns what the user names as a model (a Hub id, a folder, a file or an object) into a `Source`."""

from specc.frontend.sources.config import read_config
from specc.frontend.sources.load import load_source
from specc.frontend.sources.location import locate
from specc.frontend.sources.source import Source, TextAssets
from specc.frontend.sources.tensors import read_tensors
from specc.frontend.sources.vocabulary import check_same_tokenizer

__all__ = [
    "Source",
    "TextAssets",
    "check_same_tokenizer",
    "load_source",
    "locate",
    "read_config",
    "read_tensors",
]
