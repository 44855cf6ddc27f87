"""Test whether an idea outperforms an equally tuned baseline.

Names are imported lazily, so that reading results never imports torch and an idea file never
imports MLflow.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stagebench import meta as meta
    from stagebench.api import ablate as ablate
    from stagebench.api import judge as judge
    from stagebench.api import reproduce as reproduce
    from stagebench.api import run as run
    from stagebench.api import versus as versus
    from stagebench.errors import BadInput as BadInput
    from stagebench.errors import Failure as Failure
    from stagebench.idea.base import Idea as Idea
    from stagebench.idea.changing import extend as extend
    from stagebench.idea.changing import outputs_of as outputs_of
    from stagebench.records.config import Config as Config
    from stagebench.records.plan import Claim as Claim
    from stagebench.records.plan import Metric as Metric
    from stagebench.results.registry import Registry as Registry
    from stagebench.stats.external_scores import compare as compare
    from stagebench.storage.families import Family as Family
    from stagebench.storage.studies import Study as Study
    from stagebench.tracks.base import Classification as Classification
    from stagebench.tracks.base import Track as Track
    from stagebench.tracks.data import Batch as Batch
    from stagebench.tracks.data import Splits as Splits
    from stagebench.tracks.data import Task as Task
    from stagebench.tracks.text import Text as Text

_MODULE_BY_NAME = {
    "BadInput": "errors",
    "Batch": "tracks.data",
    "Claim": "records.plan",
    "Classification": "tracks.base",
    "Config": "records.config",
    "Failure": "errors",
    "Family": "storage.families",
    "Idea": "idea.base",
    "Metric": "records.plan",
    "Registry": "results.registry",
    "Splits": "tracks.data",
    "Study": "storage.studies",
    "Task": "tracks.data",
    "Text": "tracks.text",
    "Track": "tracks.base",
    "ablate": "api",
    "compare": "stats.external_scores",
    "extend": "idea.changing",
    "judge": "api",
    "outputs_of": "idea.changing",
    "reproduce": "api",
    "run": "api",
    "versus": "api",
}


def __getattr__(name: str) -> Any:
    if name == "meta":
        return importlib.import_module("stagebench.meta")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'stagebench' has no attribute {name!r}")
    return getattr(importlib.import_module(f"stagebench.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*_MODULE_BY_NAME, "meta"])
