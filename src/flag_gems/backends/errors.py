"""Errors whose message is all that a user needs: commands print them without a traceback."""


class ConfigError(ValueError):
    """A file cannot be used. The message names the file, the place in it and the cause."""


class UnknownNameError(ValueError):
    """No backend or target has that name."""


class DetectionError(RuntimeError):
    """There is an accelerator, but it does not work or cannot be identified."""
