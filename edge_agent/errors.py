"""Failures that a user can act on. Each carries its message and the command's exit status."""


class Failure(Exception):
    """The work could not be done."""

    exit_status = 1


class BadInput(Failure):
    """An argument or a file is wrong, and nothing was changed."""

    exit_status = 2


class Refused(Failure):
    """Policy forbids it."""

    exit_status = 3
