"""Tests of source generation for classes that are defined in memory."""

import dataclasses
import enum

import nbclient
import nbformat
import numpy as np
import pytest
import torch
from torch import nn

import stagebench as sb
from stagebench.backends.torch.job_context import open_job_context
from stagebench.options import Options
from stagebench.study.source_reader import read_source_code

NOTEBOOK_CELLS = [
    """
import torch, stagebench as sb
from torch import nn
%time x = torch.rand(300, 1, generator=torch.Generator().manual_seed(0))
""",
    """
class Wave(sb.Track):
    space = {"lr": 0.03, "epochs": 8, "hidden": 8}
    def data(self, config):
        return sb.Splits.at_random((x, torch.sin(30 * x)))

class Sines(nn.Module):
    def forward(self, x):
        return torch.sin(SPEED * x)

class Features(sb.Idea):
    def build(self, task, config):
        return nn.Sequential(Sines(), super().build(task, config))
""",
    "SPEED = 30\nstudy = sb.run(Features, track=Wave, quiet=True)\nstudy",
    "print(study.comparison.practical_verdict, type(sb.Registry().model(study.id)[0]).__name__)",
    "SPEED = 0\nsb.run(Features, track=Wave, across={'hidden': [4, 8]}, seeds=8, quiet=True)",
    "print([s.record.cost.reused for s in _.studies], _.practical_verdict)",
]


@pytest.mark.slow
def test_notebook_classes_train_in_jupyter_kernel():
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(cell) for cell in NOTEBOOK_CELLS]
    )
    nbclient.NotebookClient(notebook, timeout=300).execute()
    study_output, verdict_output, family_output, reuse_output = (
        cell.outputs[-1] for cell in notebook.cells[2:]
    )
    assert "Features: helps" in study_output["data"]["text/html"]
    assert verdict_output["text"].split() == ["helps", "Sines"]
    assert "Features, ladder" in family_output["data"]["text/html"]
    assert reuse_output["text"].startswith("[0, 8]")  # only baseline trainings are reused
    assert "helps" not in reuse_output["text"]


def make_idea_and_track(scale):
    @dataclasses.dataclass
    class Settings:
        factor: float = 1.0
        sizes: list = dataclasses.field(default_factory=list)

    class Teacher(nn.Linear):
        def forward(self, x):
            return super().forward(x) * settings.factor

    settings, offset_array, teacher = Settings(3.0), np.arange(4.0), Teacher(1, 1)
    teacher.weight.data.fill_(1), teacher.bias.data.zero_()

    def compute_offset(base_offset=scale):
        return base_offset + offset_array.sum()

    class CustomTrack(sb.Track):
        def data(self, config):
            return sb.Splits.at_random((torch.rand(50, 1), torch.rand(50)))

        def model(self, task, config):
            return Teacher(1, 1)

    class CustomIdea(sb.Idea):
        claims = (sb.Claim("sum", at_most=float("inf")),)
        squash = staticmethod(lambda value: -value)

        @torch.no_grad()
        def measure(self, model, batch, config):
            output_sum = self.squash(teacher(torch.ones(1))) + compute_offset()
            return {
                "sum": output_sum,
                "grad": output_sum.requires_grad,
                "is_teacher": isinstance(model, Teacher),
            }

    CustomIdea.space = {"later": [1, 2]}
    return CustomIdea, CustomTrack


def test_generated_source_captures_current_class_state_and_references():
    idea, track = make_idea_and_track(10)
    source_code = read_source_code(idea, Options(track=track))
    with open_job_context(source_code) as loaded_idea:
        instance = loaded_idea.create_instance("idea", {"batch_size": 8, "epochs": 1}, 0)
        measurements = instance.idea.measure(instance.model, None, None)
        assert (measurements, loaded_idea.get_space("idea")) == (
            {"sum": 13, "grad": False, "is_teacher": True},
            {"later": (1, 2)},
        )
    same_source_code, rescaled_source_code = (
        read_source_code(idea_class, Options(track=track_class))
        for idea_class, track_class in (make_idea_and_track(10), make_idea_and_track(11))
    )
    assert same_source_code == source_code
    assert (rescaled_source_code.track, rescaled_source_code.idea == source_code.idea) == (
        source_code.track,
        False,
    )


def test_unserializable_class_is_rejected():
    class Mode(enum.Enum):
        A = 1

    class CustomIdea(sb.Idea):
        mode = Mode.A

    with pytest.raises(sb.BadInput, match=r"Mode cannot be sent .* put it in a \.py file"):
        sb.run(CustomIdea)
    with pytest.raises(sb.BadInput, match=r"must be a subclass of stagebench\.Idea"):
        sb.run(Mode)
