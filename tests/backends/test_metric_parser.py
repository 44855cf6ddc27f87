import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagebench import Failure
from stagebench.backends.script.metric_parser import parse_last_value, parse_named_numbers


@pytest.mark.parametrize(
    "output",
    [
        "val_loss=9\nval_loss=1.5",
        "val_loss: 9\rval_loss: 1.5 - best_val_loss: 7 - val_loss_ema=8 - top/val_loss=6",
        '{"val_loss": 9}\n{"epoch": 2, "val_loss": 1.5}',
        "{'val_loss': tensor(1.5000, grad_fn=<Mean>)}",
        "val_loss=9\n│   val_loss   │   1.5   │",
        "val_loss = np.float64(15e-1).",
        "\x1b[1mval_loss\x1b[0m: \x1b[32m1.5\x1b[0m,next=3",
        "[INFO] val_loss=1.5%\nsaved the model with the best val_loss: see above",
    ],
)
def test_last_value_is_parsed_from_each_output_format(output):
    assert parse_last_value("val_loss", output, {"val_loss": 4})[0] == 1.5


@given(st.floats(), st.sampled_from(["{}={!r}", "{}: {!r},", '"{}": {!r}}}']))
def test_any_float_round_trips(metric_value, line_template):
    line = line_template.format("acc@1", metric_value)
    for parsed_value in (
        parse_last_value("acc@1", line, {})[0],
        parse_named_numbers(line)["acc@1"],
    ):
        assert parsed_value == metric_value or (
            math.isnan(parsed_value) and math.isnan(metric_value)
        )


def test_value_is_read_from_nested_json_output_or_logged_metrics():
    assert parse_last_value("test.loss", '{\n "test": {"loss": 2}\n}', {})[0] == 2
    assert parse_last_value("loss", "a\nbest loss=3\nb", {"loss": 4}) == (
        3,
        "a line such as 'best loss=3'",
    )
    assert parse_last_value("loss", "", {"loss": 4})[0] == 4


@pytest.mark.parametrize(
    ("output", "error_pattern"),
    [
        ("loss=1\nloss=None", "'None', which is not a valid number"),
        ("loss: 0,91", "'0,91', which is not a valid number"),
        ("Loss=1 acc=2", "Available metrics: Loss, acc"),
    ],
)
def test_invalid_or_missing_value_raises(output, error_pattern):
    with pytest.raises(Failure, match=error_pattern):
        parse_last_value("loss", output, {})
