"""Size limits above which a request is rejected. docs/reference.md lists them."""

from pathlib import Path

from stagebench.errors import BadInput

MAX_SEED_COUNT = 10_000
MAX_BUDGET = 1_000_000
MAX_EPOCH_COUNT = 100_000
MAX_STEP_COUNT = 100_000_000
MAX_GRID_VALUE_COUNT = 1_000
MAX_CONFIG_COUNT = 1_000_000
MAX_WORKER_COUNT = 1_024
MAX_SCORE_COUNT = 100_000
MAX_TASK_COUNT = 2_000
MAX_CATEGORY_COUNT = 1_000
MAX_EXAMPLE_COUNT = 10_000_000
MAX_REPORT_BYTES = 20 * 2**20
MAX_TABLE_BYTES = 512 * 2**20
MAX_TEXT_BYTES = 64 * 2**20
MAX_FAMILY_SIZE = 32
MAX_MATCHED_MODEL_COUNT = 64
MAX_NOTEBOOK_BYTES = 64 * 2**20
MAX_ARCHIVE_BYTES = 50 * 2**30


def check_limit(quantity_name: str, quantity: float, limit: int) -> None:
    if quantity > limit:
        raise BadInput(f"{quantity_name}: {quantity:,} is over the limit of {limit:,}")


def check_file_size(path: Path, max_bytes: int) -> Path:
    """Return `path`, or raise `BadInput` unless it is a file of at most `max_bytes` bytes."""
    if not path.is_file():
        raise BadInput(f"{path}: no such file")
    check_limit(f"bytes in {path}", path.stat().st_size, max_bytes)
    return path
