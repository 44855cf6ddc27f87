"""Detect and mask passwords, tokens and keys."""

import os
import re
from collections.abc import Iterable, Iterator

MASK = "***"
MIN_SEARCHED_SECRET_LENGTH = 6
"""A shorter secret is masked where it follows its name, but is not searched for in other text."""

_SECRET_NAME = re.compile(
    r"(?!no_|use_)(.*(passw(or)?d|secret|credentials?|(api|access|account|private|secret)_?key)"
    r"|(.+_)?(pw|(?<!per_)(?<!pad_)(?<!eos_)(?<!bos_)(?<!mask_)token)|.+_(pass|pwd))"
)
_RANDOM_STRING = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=-]{16,}")
_NON_SECRET_VALUE = re.compile(
    r"\*{3}|true|false|none|null|-?\d*\.\d+|\d{1,5}|[{<\[].*", re.IGNORECASE
)

_NAME = (
    r"(?P<name>(?:API )?[\w.-]{0,60}(?:key|token|pw|pwd|pass|passw(?:or)?d|secret|credentials?))"
)
_QUOTES = r"""(?:\\?["'])"""
_SEPARATOR = (
    rf"""(?:{_QUOTES}\]?\s*,|{_QUOTES}?\]?\s*(?::\s*\w+\s*=|[=:]))\s*\(?\s*|(?P<space> +)"""
)
_VALUE = (
    rf"""(?P<quoted>b?{_QUOTES}+)?(?P<value>(?(quoted)[^"'\\\n]+|[^\s"'&;\\<-][^\s"'&;\\<]*))"""
)
_NAMED_SECRET = re.compile(
    rf"(?:(?<![\w./-])|(?<=\dm)){_NAME}(?=(?:{_SEPARATOR}){_VALUE})", re.IGNORECASE
)
_SECRET_FORMATS = [
    re.compile(r"://[^\s/:@]*:(?!\d+/)(?P<value>[^\s{*]\S{0,200}?)@(?=[^\s@]*(?:\s|$))"),
    re.compile(r"\b(?:Bearer|Basic) (?P<value>(?=[A-Za-z]*[\d_=.-])[\w+/=.-]{8,})"),
    re.compile(
        r"\b(?P<value>(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-)[\w-]*[A-Za-z\d]{20}[\w-]*"
        r"|dapi[0-9a-f]{32}|(?:AKIA|ASIA)[0-9A-Z]{16}|AIza[\w-]{35})"
    ),
    re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----(?P<value>[^-*]+)"),
]


def is_secret_name(name: str) -> bool:
    normalized_name = re.sub(r"\W+", "_", name.lower()).strip("_")
    return bool(_SECRET_NAME.fullmatch(normalized_name)) or name.endswith("_KEY") or name == "Pwd"


def mask_secrets(text: str, commands: Iterable[str] = ()) -> str:
    """Mask secrets in `text`, including those that occur in `commands` or in the environment."""
    known_secrets = {match["value"] for command in commands for match in _find_secrets(command)}
    known_secrets |= {value for name, value in os.environ.items() if is_secret_name(name)}
    for secret in sorted(known_secrets, key=len, reverse=True):
        if len(secret) >= MIN_SEARCHED_SECRET_LENGTH:
            text = text.replace(secret, MASK)
    segments = []
    offset = 0
    for span_start, span_end in sorted(match.span("value") for match in _find_secrets(text)):
        if span_start >= offset:
            segments += [text[offset:span_start], MASK]
        offset = max(offset, span_end)
    return "".join([*segments, text[offset:]])


def find_secret_line(source: str) -> int | None:
    """Return the number of a line in `source` that contains a secret, or None.

    A secret that is detected by name must be a string literal of at least 8 characters.
    """
    for match in _find_secrets(source):
        if match.re is not _NAMED_SECRET or (
            match["quoted"] and re.fullmatch(r"\S{8,}", match["value"])
        ):
            return source.count("\n", 0, match.start()) + 1
    return None


def _find_secrets(text: str) -> Iterator[re.Match[str]]:
    for pattern in _SECRET_FORMATS:
        yield from pattern.finditer(text)
    for match in _NAMED_SECRET.finditer(text):
        secret_name, secret_value = match["name"], match["value"]
        # In prose, "key" and "token" do not introduce a secret value.
        is_in_prose = (
            not secret_name.startswith("-") and "." not in secret_name and bool(match["space"])
        )
        is_in_prose |= secret_name.lower() == "token" and text.startswith(": ", match.end())
        if _RANDOM_STRING.fullmatch(secret_value) or (
            is_secret_name(secret_name)
            and not is_in_prose
            and not _NON_SECRET_VALUE.fullmatch(secret_value)
        ):
            yield match
