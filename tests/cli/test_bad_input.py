"""Invalid input gives a short error that names the cause, exits with 2 and creates no store."""

import pytest

from stagebench import BadInput
from support import run_cli, run_cli_in_process

IDEA_TEMPLATE = "from stagebench import Claim, Idea\nclass Custom(Idea):\n    {}\n"


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("realnpv", "unknown idea 'realnpv'; did you mean 'realnvp'?"),
        ("realnvp --seeds abc", "'--seeds': Input should be a valid integer"),
        ("realnvp --space lr=-0.1", "lr must be a positive number, got -0.1"),
        ("broken.py", "broken.py, line 2: ModuleNotFoundError: No module named 'nowhere'"),
    ],
)
def test_invalid_input_exits_with_2_and_short_error(
    arguments, expected_message, write_file, tmp_path
):
    write_file("broken.py", "import math\nimport nowhere")
    process = run_cli("run", *arguments.split(), code=2)
    assert expected_message in process.stderr
    assert len(process.stderr.splitlines()) <= 4
    assert not list(tmp_path.glob("mlflow.db*"))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("realnvp --track dynamcs", "did you mean 'dynamics'"),
        ("realnvp --track digits", "realnvp does not fit the track 'digits'; it fits dynamics"),
        ("realnvp --space depth=2", "unknown hyperparameter 'depth'"),
        ("realnvp --space K=1.5", "K is declared as an integer"),
        ("realnvp --space K=-1,2", "coupling depth must be >= 0, got -1"),
        ("realnvp --space lr=nan", "lr must be finite"),
        ("realnvp --space lr", "takes NAME=VALUE"),
        ("realnvp --preset fast", "unknown preset"),
        ("realnvp --seeds 1000000", "over the limit of 10,000"),
        ("realnvp --epochs 0", "epochs must be an integer >= 1"),
        ("realnvp --steps 0", "steps must be an integer >= 1"),
        ("realnvp --steps 5 --epochs 5", "length is set twice"),
        ("realnvp --engine fast", "unknown engine"),
        ("realnvp --time-limit soon", "90, 15m or 2h"),
        ("realnvp --device cuda:99", "no such GPU"),
        ("realnvp --target y", "requires a table"),
        ("nothing.py", "no such Python file"),
    ],
)
def test_invalid_option_raises_bad_input(arguments, expected_message, tmp_path):
    with pytest.raises(BadInput, match=expected_message):
        run_cli_in_process("run", *arguments.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("class_body", "expected_message"),
    [
        ("def loss(self: pass", "line 3: SyntaxError"),
        (
            "def loss(self, m, b, c): return c.strenght",
            "line 3: .* unknown hyperparameter 'strenght'",
        ),
        (
            "def loss(self, m, b, c): return m(b.inputs)",
            r"single-element tensor, got shape \(64, 4, 2\)",
        ),
        ("def build(self, task, config): pass", "must return an nn.Module"),
        ("claims = (Claim('gap', at_most=1),)", "unknown measurement in a claim: 'gap'"),
        ("metric = 'accuracy'", "unknown metric of dynamics 'accuracy'"),
        ("space = {n: range(1000) for n in 'abc'}", "1,000,000,000 is over the limit"),
        ("pass\nclass Other(Idea): pass", "must define one Idea class, found Custom, Other"),
    ],
)
def test_invalid_idea_raises_bad_input(class_body, expected_message, write_file):
    with pytest.raises(BadInput, match=expected_message):
        run_cli_in_process("check", write_file("custom.py", IDEA_TEMPLATE.format(class_body)))


def test_help_does_not_import_large_dependencies():
    import_log = run_cli("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "typer" in import_log
    assert not any(package_name in import_log for package_name in ("numpy", "pydantic", "mlflow"))
