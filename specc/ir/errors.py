"""Refusals raised inside the compiler; the public API passes them on as `SpeccError`."""


class CompileError(Exception):
    """The model or machine cannot be served. The message is one line, for the user."""
