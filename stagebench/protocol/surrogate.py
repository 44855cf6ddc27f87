"""A Gaussian process model of one arm's validation loss, averaged over its hyperparameters.

warped loss = trend + residual (see `kernel`) + an offset for each seed + independent noise

The overall scale is integrated out analytically, which makes this a Student-t process. The
residual, the noise level and the seeds' share of the noise are integrated out on a grid. The warp,
which compresses high losses and leaves those near the best unchanged, is the likeliest of a few.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from stagebench.protocol.kernel import RESIDUAL_PRIOR, Inputs, compute_covariances
from stagebench.stats.permutation import FloatArray, IntArray

DRAW_COUNT = 400
NOISE_RATIOS = np.geomspace(1e-4, 3, 15)
"""The SD of the independent noise, relative to the trend's amplitude."""
SEED_VARIANCE_RATIOS, SEED_VARIANCE_PRIOR = np.array([0, 5, 1000]), np.array([0.7, 0.2, 0.1])
"""The variance of the seeds' offsets, relative to that of the independent noise."""
MAX_TOTAL_NOISE_RATIO = 8
WARP_FACTORS, WARP_PRIOR = np.array([1000, 4, 1]), np.array([0.8, 0.15, 0.05])
"""Heights above this multiple of the median config's height are compressed logarithmically."""

_TOTAL_NOISE_RATIOS = np.sqrt(1 + SEED_VARIANCE_RATIOS)[:, None] * NOISE_RATIOS
_LOG_PRIOR = np.log(np.einsum("w,r,s->wrs", WARP_PRIOR, RESIDUAL_PRIOR, SEED_VARIANCE_PRIOR))[
    ..., None
] + np.where(_TOTAL_NOISE_RATIOS <= MAX_TOTAL_NOISE_RATIO, 0, -np.inf)


class _Statistics(NamedTuple):
    """Sufficient statistics of the losses. The first axis indexes `SEED_VARIANCE_RATIOS`."""

    factors: FloatArray
    """The Cholesky factors of the precision of the configs' means."""
    whitened_means: FloatArray
    """Shape [seed variances, configs, warps]."""
    residual_squares: FloatArray
    """Shape [seed variances, warps]."""
    log_determinants: FloatArray
    """Of the covariance of the noise."""


class Surrogate:
    """The posterior of the mean loss, given finite `losses` of the `configs` at `config_indices`.

    The arrays of its grid of models are indexed by [residual, seed variance, noise].
    """

    def __init__(
        self, configs: Inputs, config_indices: IntArray, seeds: IntArray, losses: FloatArray
    ) -> None:
        self._configs, self._degrees_of_freedom = configs, len(losses) - 1
        mean_losses = np.bincount(config_indices, losses) / np.bincount(config_indices)
        self._center, self._min_loss = configs.coordinates[mean_losses.argmin()], mean_losses.min()
        heights, log_jacobians = _warp_heights(
            losses - self._min_loss, mean_losses - self._min_loss, config_indices
        )
        units = np.maximum(np.abs(heights).max(axis=0), 1e-100)
        statistics = _summarize_heights(config_indices, seeds, heights / units)
        factors = statistics.factors
        covariances = compute_covariances(configs, configs, self._center)[:, None]
        eigenvalues, eigenvectors = np.linalg.eigh(factors.mT @ covariances @ factors)
        self._projections = eigenvectors.mT @ factors.mT
        self._variances = eigenvalues.clip(0)[:, :, None] + NOISE_RATIOS[:, None] ** 2
        targets = np.moveaxis(eigenvectors.mT @ statistics.whitened_means, -1, 0)
        squares = (targets[..., None, :] ** 2 / self._variances).sum(axis=-1) + 1e-30
        squares += statistics.residual_squares.T[:, None, :, None] / NOISE_RATIOS**2
        repeat_count = len(losses) - len(mean_losses)
        log_determinants = (
            np.log(self._variances).sum(axis=-1) + statistics.log_determinants[:, None]
        )
        log_determinants += 2 * repeat_count * np.log(NOISE_RATIOS)
        log_weights = (
            _LOG_PRIOR - (log_determinants + self._degrees_of_freedom * np.log(squares)) / 2
        )
        log_weights += (log_jacobians - self._degrees_of_freedom * np.log(units))[
            :, None, None, None
        ]
        weights = np.exp(log_weights - log_weights.max())
        warp_index = weights.sum(axis=(1, 2, 3)).argmax()
        self._weights = weights[warp_index] / weights[warp_index].sum()
        self._unit, self._targets = units[warp_index], targets[warp_index]
        self._squares = squares[warp_index]
        coefficients = self._weights[..., None] * self._targets[:, :, None] / self._variances
        self._mean_weights = np.einsum("rsij,rsi->rj", self._projections, coefficients.sum(axis=2))
        weighted_scales = self._weights * np.sqrt(self._squares / self._degrees_of_freedom)
        self.independent_sd = float(self._unit * (weighted_scales * NOISE_RATIOS).sum())
        """The SD of the noise that two configs do not share at one seed."""
        self.total_sd = float(self._unit * (weighted_scales * _TOTAL_NOISE_RATIOS).sum())
        """The SD of one config's loss over the seeds."""
        self.irregular_probability = float(self._weights[1:].sum())
        """The probability that the loss is not close to quadratic."""

    def predict_mean(self, inputs: Inputs) -> FloatArray:
        covariances = compute_covariances(inputs, self._configs, self._center)
        return self._min_loss + self._unit * np.einsum("rij,rj->i", covariances, self._mean_weights)

    def sample_losses(self, inputs: Inputs) -> FloatArray:
        """Return joint draws [inputs, DRAW_COUNT]. `inputs` must begin with the observed configs.

        Each draw is a draw of the prior, corrected by its residual at the data (Matheron's rule).
        """
        covariances = compute_covariances(inputs, inputs, self._center)
        input_count, config_count = len(inputs.coordinates), len(self._configs.coordinates)
        prior_normals, noises = np.split(_get_normals(input_count + config_count), [input_count])
        quantiles = (np.arange(DRAW_COUNT) + 0.5) / DRAW_COUNT
        model_indices = self._weights.cumsum().searchsorted(quantiles)
        chi_squares = _get_chi_squares(self._degrees_of_freedom)
        scales = np.sqrt(self._squares.flat[model_indices] / chi_squares)
        group_indices, noise_indices = np.divmod(model_indices, len(NOISE_RATIOS))
        draws, prior_factors = np.empty((input_count, DRAW_COUNT)), {}
        for group_index in np.unique(group_indices).tolist():
            group = residual_index, _ = divmod(group_index, len(SEED_VARIANCE_RATIOS))
            covariance, projection = covariances[residual_index], self._projections[group]
            if residual_index not in prior_factors:
                jitter = 1e-11 * np.diag(covariance.diagonal())
                prior_factors[residual_index] = np.linalg.cholesky(covariance + jitter)
            columns = slice(*group_indices.searchsorted([group_index, group_index + 1]))
            prior_draws = prior_factors[residual_index] @ prior_normals[:, columns]
            residuals = self._targets[group][:, None] / scales[columns]
            residuals -= projection @ prior_draws[:config_count]
            residuals -= NOISE_RATIOS[noise_indices[columns]] * noises[:, columns]
            residuals /= self._variances[group][noise_indices[columns]].T
            draws[:, columns] = prior_draws + covariance[:, :config_count] @ (
                projection.T @ residuals
            )
        return self._min_loss + self._unit * scales * draws


def _get_normals(row_count: int) -> FloatArray:
    """Return standard normal values [row_count, DRAW_COUNT], which are the same in every fit."""
    return _draw_normals(2 ** (row_count - 1).bit_length())[:row_count]


@cache
def _draw_normals(row_count: int) -> FloatArray:
    return np.random.default_rng(0).standard_normal((row_count, DRAW_COUNT))


@lru_cache(maxsize=256)
def _get_chi_squares(degrees_of_freedom: int) -> FloatArray:
    return np.random.default_rng(1).chisquare(degrees_of_freedom, DRAW_COUNT)


def _warp_heights(
    heights: FloatArray, config_heights: FloatArray, config_indices: IntArray
) -> tuple[FloatArray, FloatArray]:
    """Return the warped `heights` [losses, warps], and the log Jacobian of each warp.

    The warp is linearized at each config's mean. Compressing single losses instead would hide the
    bad seeds of a config, and so change the order of the means.
    """
    positive_heights = np.sort(config_heights[config_heights > 0])
    median_height = positive_heights[len(positive_heights) // 2] if len(positive_heights) else 1e150
    thresholds = WARP_FACTORS * median_height
    mean_heights = config_heights[config_indices, None]
    ratios = mean_heights / thresholds
    slopes = 1 / np.hypot(1, ratios)
    warped_heights = thresholds * np.arcsinh(ratios) + slopes * (heights[:, None] - mean_heights)
    return warped_heights, np.log(slopes).sum(axis=0)


def _summarize_heights(
    config_indices: IntArray, seeds: IntArray, heights: FloatArray
) -> _Statistics:
    """Return the statistics of `heights` [losses, warps], by generalized least squares."""
    seed_indices = np.unique(seeds, return_inverse=True)[1]
    seed_sizes = np.bincount(seed_indices)
    incidence = np.zeros((config_indices.max() + 1, len(seed_sizes)))
    incidence[config_indices, seed_indices] = 1
    config_sums, seed_sums = (
        np.column_stack([np.bincount(indices, column) for column in heights.T])
        for indices in (config_indices, seed_indices)
    )
    seed_variances = SEED_VARIANCE_RATIOS[:, None] * seed_sizes
    shrinkages = SEED_VARIANCE_RATIOS[:, None] / (1 + seed_variances)
    shrunk_incidence = incidence * shrinkages[:, None]
    factors = np.linalg.cholesky(np.diag(incidence.sum(axis=1)) - shrunk_incidence @ incidence.T)
    whitened_means = np.linalg.solve(factors, config_sums - shrunk_incidence @ seed_sums)
    residual_squares = np.square(heights).sum(axis=0) - shrinkages @ np.square(seed_sums)
    residual_squares -= np.square(whitened_means).sum(axis=1)
    return _Statistics(
        factors, whitened_means, residual_squares.clip(0), np.log1p(seed_variances).sum(axis=1)
    )
