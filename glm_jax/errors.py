"""The error that a user can act on."""


class SetupError(ValueError):
    """A checkpoint or a setting that cannot be served. The message is one line and names the cause."""
