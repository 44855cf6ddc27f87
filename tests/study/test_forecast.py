"""Tests of the forecast of a long study, at a real terminal."""

import os
import pty
import subprocess
import sys

import pytest

LONG_STUDY_SCRIPT = """
    import fcntl, random, signal, sys, termios, time
    import stagebench as sb
    from stagebench.study import progress

    def train_arm(config, seed):
        time.sleep(0.2)
        return 0, random.Random(seed).random()

    # A background job ignores SIGINT, and this process would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    fcntl.ioctl(0, termios.TIOCSCTTY)
    progress.MAX_UNCONFIRMED_SECONDS = 1
    limit = {"max_seeds": 8} if sys.argv[1] == "limited" else {"min_seeds": 8}
    sb.versus(train_arm, train_arm, better="lower", margin=0.1, workers=1, **limit)
"""


def read_until(descriptor, expected_text):
    """Return the terminal's output up to `expected_text`, or until the terminal closes."""
    output = b""
    while expected_text not in output:
        try:
            output += os.read(descriptor, 4096)
        except OSError:
            break
    return output


@pytest.mark.parametrize(
    ("mode", "answer", "is_interrupted"),
    [("unlimited", b"n\n", True), ("unlimited", b"", False), ("limited", b"n\n", False)],
)
def test_long_study_stops_only_on_refusal(mode, answer, is_interrupted, write_file):
    terminal_descriptor, child_descriptor = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), child_descriptor)
    command = [sys.executable, write_file("long.py", LONG_STUDY_SCRIPT), mode]
    with subprocess.Popen(command, start_new_session=True, **streams) as process:
        os.close(child_descriptor)
        output = read_until(terminal_descriptor, b"at least 15 more trainings")
        os.write(terminal_descriptor, answer)
        output += read_until(terminal_descriptor, b"\0")
    os.close(terminal_descriptor)
    assert (b"Continue?" in output) == (mode == "unlimited")
    assert (b"KeyboardInterrupt" in output, process.returncode != 0) == (is_interrupted,) * 2
