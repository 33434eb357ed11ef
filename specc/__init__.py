"""specc: a compiler for speculative decoding."""

from specc.api import compile, load
from specc.runtime.errors import SpeccError
from specc.runtime.model import Model
from specc.runtime.result import Result
from specc.runtime.version import __version__

__all__ = ["Model", "Result", "SpeccError", "__version__", "compile", "load"]
