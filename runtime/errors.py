"""The one exception that callers are expected to catch."""


class SpeccError(Exception):
    """A fault the user can mend. The message is one line: the cause, then the way out."""


class OptionError(SpeccError):
    """One that a single option is to blame for, which a server names in its own protocol's words."""

    def __init__(self, message: str, option: str = "") -> None:
        super().__init__(message)
        self.option = option
