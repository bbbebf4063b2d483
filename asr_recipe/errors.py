"""The errors that users see as a message instead of a traceback, and checks that raise them."""

from collections.abc import Collection


class UserError(ValueError):
    """Bad input or an impossible setting. The message names the file or key, the cause and the way out."""


class Interrupted(Exception):
    """A signal asked the run to stop, and it has saved its state."""

    status = 75  # "temporary failure", which a job script can requeue on


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_choice(key: str, value: object, choices: Collection[object]) -> None:
    require(value in choices, f"{key}={value} is not one of: {', '.join(map(str, choices))}")


def require_positive(group: str, config: object, *names: str) -> None:
    """Check the named fields of a config; those left at None pass."""
    for name in names:
        value = getattr(config, name)
        require(value is None or value > 0, f"{group}.{name}={value} must be above 0")


def require_not_negative(group: str, config: object, *names: str) -> None:
    """Check the named fields of a config; those left at None pass."""
    for name in names:
        value = getattr(config, name)
        require(value is None or value >= 0, f"{group}.{name}={value} must not be negative")
