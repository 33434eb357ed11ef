"""Captures a model without paying again for each layer that repeats.

All of the model's Python runs, on weightless stand-ins of a symbolic length, so nothing is assumed about
which layers are alike. But torch works out the shapes and the decomposition of each distinct call only once.
"""

from specc.frontend.recording.decomposition import is_kept
from specc.frontend.recording.record import record
from specc.frontend.recording.shapes import EXAMPLE_LENGTH, NotRecordable

__all__ = ["EXAMPLE_LENGTH", "NotRecordable", "is_kept", "record"]
