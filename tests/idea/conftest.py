import textwrap

import pytest

IMPORTS = "import torch\nfrom torch import nn\nfrom stagebench import Idea\n"


@pytest.fixture
def write_idea(write_file):
    """Return a function that writes an idea class with `class_body` to `ideas/{idea_name}.py`."""

    def write_idea_file(idea_name, class_body, preamble="", base_class="Idea"):
        class_body = textwrap.indent(textwrap.dedent(class_body).strip(), "    ")
        source = (
            f"{IMPORTS}{textwrap.dedent(preamble)}\n"
            f"class {idea_name.title()}({base_class}):\n{class_body}\n"
        )
        return write_file(f"ideas/{idea_name}.py", source)

    return write_idea_file
