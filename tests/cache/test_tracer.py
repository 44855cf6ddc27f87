"""The tracer detects a change to an unselected config, which revalidation does not retrain."""

import os
import random
import sys

import pytest

import stagebench as sb

OPTIONS = {"better": "lower", "seeds": 2, "space": {"width": [1, 2]}, "workers": 1, "quiet": True}
SCRIPT = """
    import json, os, random, shutil, subprocess, sys

    seed, width = map(int, sys.argv[1:])
    shutil.copy2(__file__, "copy.txt", follow_symlinks=False)  # needs `os.supports_*` to be intact
    loss = random.Random(seed).random() + (5 if width == 1 else {expression})
    print(json.dumps({{"validation": loss, "test": loss}}))
"""
CHANGES = {
    "pretrained": ("0 if os.path.exists('pretrained') else 9", None, ""),
    "rows": ("os.path.getsize('rows')", "123456789", ""),
    "loss.sh": ("float(subprocess.check_output(['sh', 'loss.sh']))", "echo 9", "echo 0"),
}
"""Maps a file to the loss at width 2, and to the file's content before and after a change."""


def get_best_width(baseline_arm, idea_arm):
    return sb.versus(baseline_arm, idea_arm, **OPTIONS).record.bench_report.idea.best_cfg["width"]


@pytest.mark.parametrize("file_name", CHANGES)
def test_command_is_retuned_after_change_to_unselected_config(file_name, write_file):
    loss_expression, old_content, new_content = CHANGES[file_name]
    write_file("train.py", SCRIPT.format(expression=loss_expression))
    if old_content:
        write_file(file_name, old_content)
    command = f"{sys.executable} train.py {{seed}} {{width}}"
    assert get_best_width(f"{sys.executable} train.py 1{{seed}} {{width}}", command) == 1
    write_file(file_name, new_content)
    assert get_best_width(f"{sys.executable} train.py 1{{seed}} {{width}}", command) == 2


def test_function_is_retuned_after_file_creation(write_file):
    def make_arm(seed_offset):
        def train_arm(config, seed):
            is_pretrained = config["width"] == 2 and os.path.exists("pretrained")  # noqa: PTH110
            loss = random.Random(seed + seed_offset).random() + (
                0 if is_pretrained else config["width"]
            )
            return loss, loss

        return train_arm

    assert get_best_width(make_arm(0), make_arm(100)) == 1
    write_file("pretrained", "")
    assert get_best_width(make_arm(0), make_arm(100)) == 2
