"""Digests of the code and data that determine a result. The tracer records other dependencies."""

import hashlib
import importlib.metadata
from collections.abc import Iterable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from stagebench.cache.keys import compute_package_digest
from stagebench.idea.data import is_bundled_track
from stagebench.idea.dependency_recorder import suspend_dependency_recording
from stagebench.idea.loader import LoadedIdea
from stagebench.idea.sources import find_referenced_data_files
from stagebench.records.base import Arm, compute_content_digest, compute_json_digest
from stagebench.records.source_code import Corpus, Table
from stagebench.records.space import get_median_config
from stagebench.tracks.data import Splits, list_tensors


@cache
def compute_engine_digest() -> str:
    """Return a digest of the training code and of the versions of its numerical libraries."""
    with suspend_dependency_recording():
        llvm_versions = [
            distribution.version
            for distribution in importlib.metadata.distributions(name="llvmlite")
        ]
    return compute_json_digest(
        compute_package_digest(), torch.__version__, np.__version__, llvm_versions[:1]
    )


def compute_data_digest(loaded_idea: LoadedIdea) -> str:
    """Return a digest of the data that a study scores on, independent of the engine version."""
    track, track_source = loaded_idea.track, loaded_idea.source_code.track
    if isinstance(track_source, Table | Corpus):
        return track_source.digest
    if is_bundled_track(track) and track.name != "text":  # the text corpus varies by Python version
        return compute_json_digest(track.name)
    return compute_json_digest(
        track.name,
        _compute_splits_digest(
            loaded_idea.get_splits(get_median_config(loaded_idea.shared_space), 0)
        ),
    )


def compute_arm_digest(loaded_idea: LoadedIdea, arm: Arm) -> str:
    """Return a digest of the code and data of `arm`.

    The digest excludes the arm's role and the other arm's files, so that studies can share arms.
    """
    source_digests = sorted(source.digest for source in loaded_idea.source_code.sources)
    data_digests = (
        compute_data_digest(loaded_idea),
        _compute_splits_digest(
            loaded_idea.get_splits(get_median_config(loaded_idea.shared_space), 0)
        ),
    )
    files_by_source = (
        find_referenced_data_files(source.files.values(), source.folder)
        for source in loaded_idea.source_code.sources
    )
    file_digests = [
        (file.name, compute_content_digest(file)) for files in files_by_source for file in files
    ]
    return compute_json_digest(
        loaded_idea.arms[arm].__qualname__,
        _get_component_digests(loaded_idea, arm),
        source_digests,
        data_digests,
        file_digests,
    )


def _get_component_digests(loaded_idea: LoadedIdea, arm: Arm) -> list[str]:
    """Return the source digest of each idea class in `arm`, in composition order.

    Class names are not unique across files, so they cannot identify the order.
    """
    source_code = loaded_idea.source_code
    digest_by_class = {
        loaded_idea.get_idea_class(source): source.digest
        for source in (*source_code.idea, *source_code.baseline)
    }
    return [digest_by_class.get(idea_class, "") for idea_class in loaded_idea.components[arm]]


def compute_tensors_digest(tensors: Iterable[Tensor]) -> str:
    hasher = hashlib.sha256()
    for tensor in tensors:
        hasher.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def _compute_splits_digest(splits: Splits) -> str:
    """Return a digest of `splits`.

    Training data with random transforms is excluded, since the transforms may be unseeded.
    """
    train_data = None if splits.redraw else splits.task.train
    return compute_tensors_digest(
        list_tensors([train_data, splits.validation, splits.test, splits.task.calibration])
    )
