"""Tests that functions and notebook classes train with in-memory module values."""

import importlib
import pickle
import sys
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import stagebench as sb
from bench import Bench
from stagebench.execution.serialization import serialize_object
from stagebench.idea.module_state import build_overrides, find_changed_values
from workers import FunctionExecutor

CONFIG_MODULE_SOURCE = """
    import dataclasses, enum, functools, logging, math, re, threading
    from random import random
    from sys import argv, stdout
    import numpy as np

    BONUS, PATH, WIDTHS, OPTIONS = 0.0, None, [8, 8], {"adam": {"beta": 0.9}}
    DATA, squash = np.ones((5, 2)), math.tanh
    FILE, FORMATTER, _RATE, LONG = "sales_2024-01-01.csv", logging.Formatter(), 0.1, [0] * 1500
    LOCK, PATTERN, LOGGER = threading.Lock(), re.compile("a"), logging.getLogger("own")

    class Defaults:
        rate = 0.1

        def get_rate(self):
            return self.rate

    class Mode(enum.Enum):
        FAST = 1

    @dataclasses.dataclass(slots=True)
    class Model:
        width: int = 8

    MODEL, OVERRIDES, STAGES, MODELS = Model(), {}, [], {}
    SCALE, rounded = np.float32(1), functools.partial(round, ndigits=2)
    WORDS, step_count = set("abcdefghijklmnop"), 0
    cache, history, loaded = {}, [], None

    def register(function):
        MODELS[function.__name__] = function

    @functools.cache
    def load(): return 1

    def get_bonus(default=0):
        return BONUS + default

    def score(seed):
        global loaded, step_count
        step_count += 1
        cache[seed], loaded = 1, np.ones(3)
        history.append(seed)
        return seed + BONUS
"""
# Maps a notebook statement to an expression whose value the statement changes.
EXPRESSION_BY_STATEMENT = {
    "c.BONUS = 5.0": "c.get_bonus()",
    "c.PATH = 'other.csv'": "c.PATH",
    "c.PATH = [1.0, 5.0]": "c.PATH",
    "c.PATH = abs": "c.PATH",
    "c.WIDTHS.append(8)": "c.WIDTHS",
    "c.OPTIONS['adam'].update(beta=0.5)": "c.OPTIONS",
    "c.DATA = c.DATA[:2]": "c.DATA.shape",
    "c.DATA /= 255": "c.DATA.max()",
    "c.squash = np.sin": "c.squash(1)",
    "c.Defaults.rate = 1.0": "c.Defaults().get_rate()",
    "c.Defaults.get_rate = lambda self: 7": "c.Defaults().get_rate()",
    "c.MODEL.width = 16": "(c.MODEL.width, isinstance(c.MODEL, c.Model))",
    "c.OVERRIDES.update(lr=0.1)": "c.OVERRIDES",
    "c.STAGES.append('flip')": "c.STAGES",
    "c.register(abs)": "c.MODELS",
    "c.NEW = 1": "getattr(c, 'NEW', None)",
    "del c.BONUS": "getattr(c, 'BONUS', None)",
    "del c.Defaults.rate": "getattr(c.Defaults(), 'rate', None)",
    "c.SCALE = np.float32(2)": "c.SCALE",
    "c.rounded.keywords.update(ndigits=1)": "c.rounded(0.123)",
    "c.FILE = 'sales_2025-06-30.csv'": "c.FILE",
    "c.FORMATTER.datefmt = 'x'": "c.FORMATTER.datefmt",
    "c._RATE = 0.2": "c._RATE",
    "c.LONG[1200] = 1": "c.LONG[1200]",
    "c.step_count = 9": "c.step_count",
    "c.get_bonus.__defaults__ = (3,)": "c.get_bonus()",
    "c.score(4)": "(c.history, c.cache)",
}


@pytest.fixture
def config_module(write_file, monkeypatch):
    write_file("user_config.py", CONFIG_MODULE_SOURCE)
    write_file(
        "user_training.py", "def arm(c, s): import user_config; return [user_config.score(s)] * 2"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    importlib.import_module("user_training")
    yield importlib.import_module("user_config")
    del sys.modules["user_config"], sys.modules["user_training"]


def call_in_worker(function):
    overrides, pickled_function = build_overrides([function]), serialize_object(function)
    with closing(FunctionExecutor(1, "numpy")) as executor:
        return executor.submit_function(
            lambda: overrides.apply_once() or pickle.loads(pickled_function)()
        ).result()


@pytest.mark.parametrize("statement", EXPRESSION_BY_STATEMENT)
def test_worker_receives_in_memory_value(statement, config_module):
    expression = EXPRESSION_BY_STATEMENT[statement]

    def evaluate_expression():
        return repr(eval(expression, {"c": config_module}))

    file_value = evaluate_expression()
    exec(statement, {"c": config_module, "np": np})
    assert call_in_worker(evaluate_expression) == evaluate_expression() != file_value


def test_unchanged_module_has_no_overrides(config_module):
    config_module.load()
    config_module.random()
    assert find_changed_values([sys.modules["user_training"].arm]).digests == {}


def test_overrides_include_lazily_imported_module_and_exclude_unused_module(config_module):
    config_module.BONUS = 5.0
    assert list(find_changed_values([sys.modules["user_training"].arm]).digests) == [
        ("user_config", "BONUS")
    ]
    assert not build_overrides([lambda config, seed: (seed, seed)]).payload


def test_edited_function_runs_in_memory_version_until_reload(config_module):
    module_path = Path(config_module.__file__)
    module_path.write_text(module_path.read_text().replace("BONUS + default", "BONUS - 100"))

    def set_global_and_call():
        config_module.BONUS = 2.0
        return config_module.get_bonus()

    assert call_in_worker(set_global_and_call) == 2.0


def test_timestamp_is_sent_but_excluded_from_identity(write_file, config_module):
    module_path = Path(config_module.__file__)
    module_path.write_text(f"{module_path.read_text()}\nimport time\nSTART_TIME = time.time()\n")
    importlib.reload(config_module)
    assert call_in_worker(lambda: config_module.START_TIME) == config_module.START_TIME
    assert build_overrides([config_module.score]).identity == ""
    config_module.BONUS = 1.0
    assert build_overrides([config_module.score]).identity != ""


def test_versus_trains_with_in_memory_value(config_module):
    def run_versus():
        arms = (lambda config, seed: (seed, seed)), sys.modules["user_training"].arm
        return sb.versus(*arms, better="higher", seeds=2, quiet=True)

    for config_module.BONUS in (5.0, -1.0):
        assert run_versus().comparison.effect == config_module.BONUS


def test_notebook_class_trains_with_in_memory_value(config_module):
    class Bonus(sb.Idea):
        def loss(self, model, batch, hyperparameters):
            return super().loss(model, batch, hyperparameters) + config_module.get_bonus()

    config_module.BONUS = 500.0
    bench = Bench(Bonus, steps=1, engine="plain")
    assert bench.train_eagerly(bench.make_spec(0)).curves["train_loss"][0][1] > 500


def test_unserializable_value_is_rejected_by_name_before_store_is_created(config_module):
    class Bonus(sb.Idea):
        def loss(self, model, batch, hyperparameters):
            return super().loss(model, batch, hyperparameters) + config_module.BONUS

    config_module.PATH = threading.Lock()
    with pytest.raises(sb.BadInput, match=r"^user_config\.PATH differs from the value"):
        sb.versus(
            lambda config, seed: (seed, seed),
            lambda config, seed: (0, config_module.score(seed)),
            better="higher",
        )
    for idea, options in ((Bonus, {}), ("placebo", {"on": Bonus})):
        with pytest.raises(sb.BadInput, match=r"^user_config\.PATH differs from the value"):
            sb.run(idea, **options)
    assert not Path("mlflow.db").exists()
