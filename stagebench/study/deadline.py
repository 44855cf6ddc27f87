"""A command's time limit."""

import time

from stagebench.options import Options

DEFAULT_SECONDS = 300
"""The time limit for optional looks. Only a user's explicit limit cancels mandatory looks."""


class Deadline:
    """A time limit measured from construction with `time.monotonic`, the event loop's clock."""

    def __init__(self, options: Options) -> None:
        limit_seconds = options.time_limit_seconds
        self._start_time = time.monotonic()
        self.limit = limit_seconds or (None if options.budget else DEFAULT_SECONDS)
        """The limit in seconds. A budget lifts the default."""
        self.end_time = self.limit and self._start_time + self.limit
        self.strict_end_time = self.end_time if limit_seconds else None
        """`end_time` if the user set a time limit, otherwise None."""

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time
