"""The one error of this package."""


class ScheduleError(ValueError):
    """A time, rate, window, orbit or order makes no sense. The message names the cause."""
