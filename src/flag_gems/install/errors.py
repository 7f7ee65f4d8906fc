"""The installer's errors. After any but `UndoError`, the environment is as it was."""


class InstallError(RuntimeError):
    """A step failed."""


class RequestError(InstallError):
    """The request cannot work here, and no step was tried."""


class UndoError(InstallError):
    """A step failed, and so did putting the old files back."""
