"""Tracks on public datasets bundled with Python packages. Nothing is downloaded."""

from typing import Any

import torch

from stagebench.records.config import Config
from stagebench.tracks.base import Classification, Track
from stagebench.tracks.data import Batch, Splits, standardize_values
from stagebench.tracks.splitting import split_rows


class Mnist1d(Classification):
    """MNIST-1D: ten classes of length-40 signals, 4000 to train and 1000 to test."""

    name = "mnist1d"
    space = {"epochs": 30, "batch_size": 100, "hidden": 100}
    shuffled = False

    def data(self, config: Config) -> Splits:
        from mnist1d.data import get_dataset_args, make_dataset

        dataset_args = get_dataset_args()
        dataset_args.shuffle_seq = self.shuffled
        dataset = make_dataset(dataset_args)
        return _build_splits(
            (dataset["x"], dataset["y"]),
            (dataset["x_test"], dataset["y_test"]),
            validation_fraction=0.1,
        )


class ShuffledMnist1d(Mnist1d):
    """MNIST-1D with a fixed random permutation of its 40 positions, which removes locality."""

    name = "mnist1d_shuffled"
    shuffled = True


class Digits(Classification):
    """scikit-learn's 8×8 handwritten digits: the first half to train, the second to test."""

    name = "digits"
    space = {"epochs": 30}

    def data(self, config: Config) -> Splits:
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        midpoint = len(labels) // 2
        return _build_splits(
            (images[:midpoint] / 16, labels[:midpoint]), (images[midpoint:] / 16, labels[midpoint:])
        )


class Diabetes(Track):
    """Disease progression of 442 patients from ten measurements (Efron et al.), 10% to test."""

    name = "diabetes"

    def data(self, config: Config) -> Splits:
        from sklearn.datasets import load_diabetes
        from sklearn.model_selection import train_test_split

        x, x_test, y, y_test = train_test_split(
            *load_diabetes(return_X_y=True), test_size=0.1, random_state=13
        )
        return _standardize_splits(_build_splits((x, y), (x_test, y_test)), include_inputs=True)


class Co2(Track):
    """Interpolate Mauna Loa's weekly CO₂ from time, with a random 20% to test."""

    name = "co2"

    def data(self, config: Config) -> Splits:
        from statsmodels.datasets import co2

        co2_ppm = torch.tensor(co2.load_pandas().data["co2"].to_numpy())
        normalized_time = torch.linspace(0, 1, len(co2_ppm)).unsqueeze(1)
        is_observed = co2_ppm.isfinite()
        splits = Splits.at_random(
            (normalized_time[is_observed], co2_ppm[is_observed]), validation=0.16, test=0.2
        )
        return _standardize_splits(splits, include_inputs=False)


def _build_splits(train_split: Any, test_split: Any, validation_fraction: float = 0.2) -> Splits:
    """Build `Splits` from a published split, taking the validation rows from `train_split`."""
    all_examples = Batch(*map(torch.as_tensor, train_split))
    train_indices, validation_indices, _ = split_rows(
        len(all_examples.inputs), validation=validation_fraction, test=0
    )
    return Splits(
        all_examples.rows(train_indices), all_examples.rows(validation_indices), test_split
    )


def _standardize_splits(splits: Splits, *, include_inputs: bool) -> Splits:
    train_batch = splits.task.train
    standardized_splits = (
        (
            standardize_values(x, train_batch.inputs) if include_inputs else x,
            standardize_values(y, train_batch.targets),
        )
        for x, y in (train_batch, splits.validation, splits.test)
    )
    return Splits(*standardized_splits)
