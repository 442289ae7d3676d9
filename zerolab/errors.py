"""Errors that a user can act on. Each kind has the exit code that the command line gives it."""


class ZerolabError(Exception):
    """The answer is no."""

    exit_code = 1

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(f"{message}\n  {fix}" if fix else message)
        self.message = message
        self.fix = fix


class UsageError(ZerolabError):
    """A wrong argument or an unreadable file."""

    exit_code = 2


class UnreachableError(ZerolabError):
    """Something that was needed for the answer did not respond."""

    exit_code = 3
