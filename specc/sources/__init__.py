"""Turns what the user names as a model (a Hub id, a folder, a file or an object) into a `Source`."""

from specc.sources.config import read_config
from specc.sources.load import load_source
from specc.sources.location import locate
from specc.sources.source import Source, TextAssets
from specc.sources.tensors import read_tensors
from specc.sources.vocabulary import check_same_tokenizer

__all__ = [
    "Source",
    "TextAssets",
    "check_same_tokenizer",
    "load_source",
    "locate",
    "read_config",
    "read_tensors",
]
