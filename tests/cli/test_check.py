import pytest

from stagebench import BadInput
from support import parse_strict_json, run_cli, run_cli_in_process

FAULTS = {
    "a has an effect": "space = {'a': [1.0, 2.0]}",
    "finite loss": "def loss(self, m, b, c): return super().loss(m, b, c) / 0",
    "repeatable": "def loss(self, m, b, c): return super().loss(m, b, c) * os.urandom(1)[0] ** 2",
    "neutral is the baseline": "streams, neutral = 'other', {'epochs': 2}",
    "math check": "def check(self): return {'wrong': 1e-6}",
}


@pytest.mark.parametrize("check_name", FAULTS)
def test_check_detects_injected_fault(check_name, write_file):
    path = write_file(
        "custom.py",
        f"import os, stagebench\nclass Custom(stagebench.Idea):\n  {FAULTS[check_name]}",
    )
    check_results = parse_strict_json(run_cli_in_process("check", path, "--json"))
    assert [
        check_result["name"] for check_result in check_results if check_result["passed"] is False
    ] == [check_name]


def test_failed_check_exits_with_1(write_file):
    path = write_file(
        "custom.py", f"import stagebench\nclass Custom(stagebench.Idea):\n  {FAULTS['math check']}"
    )
    assert "FAILED" in run_cli("check", path, code=1).stdout


def test_new_rejects_existing_file_and_invalid_names():
    run_cli_in_process("new", "custom")
    for idea_name in ("custom", "../up", "two words"):
        with pytest.raises(BadInput):
            run_cli_in_process("new", idea_name)


def test_catalogue_commands_list_ideas_and_tracks(write_file):
    write_file("ideas/broken.py", "import nowhere")
    row_by_idea = {
        row["idea"]: row for row in parse_strict_json(run_cli_in_process("ideas", "--json"))
    }
    assert len(row_by_idea) == 23
    assert row_by_idea["conv_net"]["track"] == "mnist1d"
    assert "nowhere" in row_by_idea["broken"]["about"]
    assert all(
        track_name in run_cli_in_process("tracks")
        for track_name in ("dynamics_noisy", "mnist1d", "digits", "co2")
    )
