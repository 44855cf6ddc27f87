"""Loading of a text corpus for language model training."""

import hashlib
from pathlib import Path

from stagebench import limits
from stagebench.errors import BadInput
from stagebench.records.source_code import Corpus

MIN_DUPLICATE_LINE_LENGTH, DUPLICATE_WINDOW_LENGTH = 40, 120
"""The minimum character counts at which a line, or a window of short lines, is deduplicated.

Text of this length rarely recurs by chance, so a duplicate would leak between splits.
"""


def read_corpus(path: Path) -> Corpus:
    from stagebench.tables.files import read_text

    corpus_text = read_text(limits.check_file_size(path, limits.MAX_TEXT_BYTES))
    limits.check_limit(f"unpacked characters in {path}", len(corpus_text), limits.MAX_TEXT_BYTES)
    if "\0" in corpus_text:
        raise BadInput(f"{path} is not text: it contains a NUL character")
    return build_corpus(corpus_text, str(path.absolute()))


def build_corpus(corpus_text: str, path: str) -> Corpus:
    """Return `corpus_text` as a UTF-8 corpus with LF line endings and long duplicates removed."""
    lines = corpus_text.strip().splitlines()
    seen_keys = set()
    unique_lines = []
    trailing_window = ""
    for line in lines:
        stripped_line = line.strip()
        trailing_window = (
            f"{trailing_window}\n{stripped_line}"[-DUPLICATE_WINDOW_LENGTH:]
            if stripped_line
            else trailing_window
        )
        deduplication_key = (
            stripped_line if len(stripped_line) >= MIN_DUPLICATE_LINE_LENGTH else trailing_window
        )
        if not (stripped_line and deduplication_key in seen_keys):
            unique_lines.append(line)
        seen_keys.add(deduplication_key)
    corpus_bytes = "\n".join(unique_lines).encode()
    size_note = f"{Path(path).name}: {len(corpus_bytes):,} bytes"
    if duplicate_count := len(lines) - len(unique_lines):
        size_note += f", without {duplicate_count:,} lines that repeat earlier ones"
    digest = hashlib.sha256(corpus_bytes).hexdigest()[:32]
    return Corpus(path=path, digest=digest, notes=(size_note,), content=corpus_bytes)
