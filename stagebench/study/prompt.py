"""Offer to stop a long study. Training continues meanwhile, and without an answer."""

import asyncio
import os
import signal
import sys
from contextlib import suppress

ANSWER_TIMEOUT_SECONDS = 60


def is_attended() -> bool:
    """Return whether this process is the foreground job of the terminal on its standard streams."""
    with suppress(AttributeError, OSError, ValueError):
        return sys.stderr.isatty() and os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    return False


def interrupt_on_refusal() -> None:
    """Interrupt this process, as Ctrl-C does, if the next line of input starts with "n"."""
    loop, descriptor = asyncio.get_running_loop(), sys.stdin.fileno()

    def read_answer() -> None:
        loop.remove_reader(descriptor)
        # A background job that reads from its terminal would be suspended.
        if is_attended() and os.read(descriptor, 1024).strip().lower().startswith(b"n"):
            os.kill(os.getpid(), signal.SIGINT)

    loop.add_reader(descriptor, read_answer)
    loop.call_later(ANSWER_TIMEOUT_SECONDS, loop.remove_reader, descriptor)
