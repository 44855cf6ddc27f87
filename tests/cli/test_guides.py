"""Execute the guides: write each file listing, and run each shell command."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import stagebench as sb
from support import ROOT

CODE_BLOCK = re.compile(
    r"(?:as `(?P<file>[^`]+)`:\n\n)?```(?P<language>\w+)\n(?P<text>.*?)```", re.DOTALL
)
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


SLOW_GUIDES = ("training", "own-data", "own-script", "pipelines", "next-questions")


@pytest.mark.parametrize(
    "guide_name",
    ["first-idea", "scores", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_GUIDES)],
)
def test_guide_commands_succeed(guide_name, write_file):
    combined_stdout = ""
    for code_block in CODE_BLOCK.finditer((ROOT / "docs" / f"{guide_name}.md").read_text()):
        if code_block["file"]:
            write_file(code_block["file"], code_block["text"])
            continue
        if code_block["language"] in ("text", "yaml"):
            continue
        assert code_block["language"] == "sh"
        process = subprocess.run(
            ["bash", "-ec", code_block["text"]],
            capture_output=True,
            text=True,
            env=os.environ | {"PATH": PATH},
        )
        assert process.returncode == 0, process.stderr
        combined_stdout += process.stdout
    assert "paired seeds" in combined_stdout


def test_registry_page_example_runs(populated_store):
    (code_block,) = CODE_BLOCK.finditer((ROOT / "docs/registry.md").read_text())
    namespace = {}
    exec(code_block["text"], namespace)
    assert isinstance(namespace["registry"], sb.Registry)


def test_documentation_link_targets_exist():
    for page_path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for link_target in re.findall(r"\]\(([^)#]+)", page_path.read_text()):
            assert (page_path.parent / link_target).exists(), f"{page_path.name}: {link_target}"
