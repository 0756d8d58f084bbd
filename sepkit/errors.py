"""The one error that sepkit raises for a caller's mistake."""


class InputError(ValueError):
    """A file, setting or array cannot be used. The message names it and says why."""


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless the condition holds."""
    if not condition:
        raise InputError(message)
