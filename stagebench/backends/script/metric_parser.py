"""Parse a command's scores and other metrics from its output or its MLflow logs."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from stagebench.errors import Failure, join_truncated

_ANSI_ESCAPE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?)\b)"
_ASSIGNMENT = r"""["']?[ \t]*[=:][ \t]*["']?(?:[\w.]+\(|\[(?=[^,\]]*\]))*"""
"""Matches the text between a name and its value, as in `'loss': tensor(` or `loss=np.float64(`."""
_NAME_BOUNDARY = r"(?<![\w./@-])"
_NAMED_NUMBER = re.compile(
    rf"{_NAME_BOUNDARY}([A-Za-z][\w./@-]{{0,99}}){_ASSIGNMENT}({_NUMBER})(?![\w:])"
)


def parse_named_numbers(output: str) -> dict[str, float]:
    """Return the last value of each named number in `output`."""
    return {
        metric_name: float(metric_value)
        for metric_name, metric_value in _NAMED_NUMBER.findall(_ANSI_ESCAPE.sub("", output))
    }


def parse_last_value(
    metric_name: str, output: str, logged_metrics: Mapping[str, float]
) -> tuple[float, str]:
    """Return the last value of metric `metric_name` and a description of its source.

    `output` takes precedence over `logged_metrics`, which the command logged to MLflow.
    """
    output = _ANSI_ESCAPE.sub("", output)
    if occurrences := sorted(
        _find_occurrences(metric_name, output), key=lambda occurrence: occurrence[0]
    ):
        offset, metric_value = occurrences[-1]
        if isinstance(metric_value, str):
            raise Failure(
                f"the last value of {metric_name} is {metric_value!r}, which is not a valid number"
            )
        text_before, text_after = output[max(0, offset - 40) : offset], output[offset : offset + 80]
        line = re.split("[\r\n]", text_before)[-1] + re.split("[\r\n]", text_after)[0]
        return metric_value, f"a line such as {line!r}"
    if metric_name in logged_metrics:
        return logged_metrics[metric_name], "what it logs to MLflow"
    available_names = join_truncated(
        dict.fromkeys([*parse_named_numbers(output), *logged_metrics]), 12
    )
    raise Failure(
        f"the command neither printed {metric_name}=… or {metric_name}: …, "
        "nor logged it to MLflow. "
        f"Available metrics: {available_names or 'none'}"
    )


def parse_last_score_object(output: str) -> Any:
    """Return the last JSON object that starts a line and has a `test` key.

    If there is none, return a list that holds the tail of `output`, for the error message.
    """
    score_objects = (
        json_object for _, json_object in _parse_json_objects(output) if "test" in json_object
    )
    return next(score_objects, [output[-200:]])


def _find_occurrences(metric_name: str, output: str) -> Iterator[tuple[int, float | str]]:
    """Yield the offset and value of each occurrence of metric `metric_name` in `output`.

    Non-numeric values are yielded as strings, so that the caller cannot select a stale value.
    """
    non_numeric_pattern = r"null\b|None\b|[-+]?\d+,\d[\d,.]*"
    pattern = (
        rf"{_NAME_BOUNDARY}{re.escape(metric_name)}{_ASSIGNMENT}"
        rf"(?:({non_numeric_pattern})|({_NUMBER}))"
    )
    for match in re.finditer(pattern, output):
        yield match.start(), match[1] or float(match[2])
    for match in re.finditer(rf"[│|] *{re.escape(metric_name)} *[│|] *({_NUMBER}) *[│|]", output):
        yield match.start(), float(match[1])  # a table row, as in Lightning's summary
    if not re.search("[./]", metric_name):
        return
    for object_offset, json_node in _parse_json_objects(output):
        with suppress(KeyError, TypeError, ValueError):
            for key in re.split("[./]", metric_name):
                json_node = json_node[key]
            yield object_offset, float(json_node)
            return


def _parse_json_objects(output: str) -> Iterator[tuple[int, Any]]:
    """Yield the offset and value of each JSON object that starts a line, in reverse order."""
    for object_offset in reversed(
        [match.start() for match in re.finditer(r"^\{", output, re.MULTILINE)]
    ):
        with suppress(json.JSONDecodeError, RecursionError):
            yield object_offset, json.JSONDecoder().raw_decode(output, object_offset)[0]
