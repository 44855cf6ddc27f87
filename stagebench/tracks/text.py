"""Predict the next byte of a text, with a small GPT."""

import math
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from stagebench.errors import BadInput
from stagebench.models.gpt import GPT
from stagebench.records.config import Config
from stagebench.records.source_code import Corpus
from stagebench.tables.corpus import build_corpus
from stagebench.tracks.base import CROSS_ENTROPY, Track
from stagebench.tracks.data import Splits, Task
from stagebench.tracks.splitting import split_rows

BLOCK_COUNT = 200
"""The number of contiguous blocks of the text. Each block belongs to exactly one split."""
VALIDATION_BYTES, TEST_BYTES = 2**13, 2**15
"""The maximum number of scored bytes, sampled evenly from the blocks of the split."""
WARMUP_FRACTION = 0.1


class Text(Track):
    """Next-byte prediction on Python's help texts, or on a user-provided text."""

    name = "text"
    model_name = "gpt_small"
    metrics = (CROSS_ENTROPY,)
    row_means = ("cross_entropy",)
    space = {
        "lr": [0.001, 0.003, 0.01, 0.03, 0.1],
        "epochs": None,
        "steps": 500,
        "batch_size": 16,
        "hidden": 32,
        "layers": 2,
        "heads": 2,
        "context": 32,
        "n_train": 100_000,  # maximum number of training windows
    }
    corpus: Corpus | None = None

    def data(self, config: Config) -> Splits:
        corpus_bytes = (self.corpus or _load_help_corpus()).content
        window_size = config.context + 1
        windows_per_block = len(corpus_bytes) // (BLOCK_COUNT * window_size)
        if config.context < 1 or not windows_per_block:
            raise BadInput(
                f"the text has {len(corpus_bytes):,} bytes, and a context of {config.context} "
                f"needs {BLOCK_COUNT * max(2, window_size):,}"
            )
        byte_tensor = torch.from_numpy(np.frombuffer(corpus_bytes, np.uint8).copy())
        blocks = byte_tensor[: len(byte_tensor) // BLOCK_COUNT * BLOCK_COUNT].view(BLOCK_COUNT, -1)
        blocks = blocks[:, : windows_per_block * window_size]
        max_window_counts = (
            config.n_train,
            VALIDATION_BYTES // window_size + 1,
            TEST_BYTES // window_size + BLOCK_COUNT // 5,
        )
        split_data = []
        window_indices = torch.empty(0)
        for block_indices, window_count in zip(
            split_rows(BLOCK_COUNT, validation=0.2, test=0.2), max_window_counts, strict=True
        ):
            windows = blocks[block_indices.sort().values].view(-1, window_size)
            window_count = min(window_count, len(windows))
            window_indices = torch.arange(window_count) * len(windows) // window_count
            split_data.append(
                (windows[window_indices, :-1].long(), windows[window_indices, 1:].long())
            )
        splits = Splits(*split_data)
        # After the loop, `window_indices` belongs to the test split.
        splits.test_units = window_indices // windows_per_block
        return splits

    def model(self, task: Task, config: Config) -> nn.Module:
        if config.heads < 1 or config.hidden % config.heads:
            raise BadInput(f"hidden ({config.hidden}) must be divisible by heads ({config.heads})")
        return GPT(config.hidden, config.layers, config.heads, config.context)

    def optimizer(self, model: Any, config: Config) -> Any:
        parameter_groups = [
            {
                "params": [weight for weight in model.parameters() if weight.dim() > 1],
                "weight_decay": 0.1,
            },
            {
                "params": [weight for weight in model.parameters() if weight.dim() < 2],
                "weight_decay": 0.0,
            },
        ]
        return torch.optim.AdamW(parameter_groups, lr=config.lr, betas=(0.9, 0.95), fused=True)

    def schedule(self, optimizer: Any, steps: int, config: Config) -> Any:
        return torch.optim.lr_scheduler.LambdaLR(
            optimizer, partial(_compute_lr_factor, step_count=steps)
        )

    def loss(self, prediction: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(prediction.flatten(0, 1), targets.flatten())

    def score(self, prediction: Tensor, targets: Tensor) -> Mapping[str, Tensor | float]:
        return {"cross_entropy": Text.loss(self, prediction, targets)}


def create_text_track(corpus: Corpus) -> Track:
    track = Text()
    track.corpus = corpus
    track.name = Path(corpus.path).name
    return track


def _compute_lr_factor(step_index: int, step_count: int) -> float:
    """Return the learning-rate factor: linear warm-up, then cosine decay to zero."""
    warmup_steps = math.ceil(WARMUP_FRACTION * step_count)
    if step_index < warmup_steps:
        return (step_index + 1) / warmup_steps
    return (
        1 + math.cos(math.pi * (step_index - warmup_steps) / max(1, step_count - warmup_steps))
    ) / 2


@cache
def _load_help_corpus() -> Corpus:
    from pydoc_data.topics import topics

    return build_corpus("\n".join(topics.values()), "pydoc_data")
