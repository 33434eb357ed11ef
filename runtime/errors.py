"""The one exception that callers are expected to catch."""


class SpeccError(Exception):
    """A fault the user can mend. The message is one line: the cause, then the way out."""
