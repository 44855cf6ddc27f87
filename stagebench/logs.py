"""Print stagebench's log records when `--verbose` is set."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("stagebench")


@contextmanager
def log_verbosely(is_enabled: bool) -> Iterator[None]:
    """Print every record to standard error, and the full traceback of an uncaught error."""
    if not is_enabled or logger.handlers:
        yield
        return
    handler = logging.StreamHandler()
    previous_level = logger.level
    handler.setFormatter(_MaskingFormatter("%(asctime)s %(name)s: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    except Exception:
        logger.debug("the command failed", exc_info=True)
        raise
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


class _MaskingFormatter(logging.Formatter):
    """A formatter that masks secrets, since a traceback may contain a command or a URI."""

    def format(self, record: logging.LogRecord) -> str:
        from stagebench.records.secrets import mask_secrets

        return mask_secrets(super().format(record))
