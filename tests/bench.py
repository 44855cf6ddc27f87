"""Train in this process by the JIT, and by the eager loop as the JIT's reference."""

import safetensors.torch
import torch

from stagebench.backends.torch import operations
from stagebench.backends.torch.search_space import build_arm_spaces
from stagebench.backends.torch.setup import Request
from stagebench.errors import JitUnsupportedError
from stagebench.options import Options
from stagebench.records.base import compute_json_digest
from stagebench.records.space import get_median_config
from stagebench.records.training import WEIGHTS_FILE_NAME, Spec
from stagebench.study.source_reader import read_source_code


class Bench:
    """A test harness that sets up and trains one arm of `idea` in the current process."""

    def __init__(self, idea, arm="idea", device="cpu", **options):
        options = Options(**options)
        self.source_code, self.arm = read_source_code(idea, options), arm
        self.declaration = operations.build_declaration(self.source_code)
        self.space = build_arm_spaces(self.declaration, options)[arm]
        request = Request(options.engine, device)
        self.setup = operations.set_up_arm(
            self.declaration.code[arm], self.space, self.declaration.costly_metric_names, request
        )
        if self.setup.gpu_candidate:
            self.setup = operations.set_up_arm_on_gpu(self.setup, request)

    def make_spec(self, seed, phase="tune", **config):
        return Spec(self.arm, self.setup.key, phase, get_median_config(self.space) | config, seed)

    def train(self, *specs):
        """Train `specs` by the engine that the preflight selected, without a reference run."""
        return operations.train_specs(self.setup, specs)

    def train_eagerly(self, spec):
        return operations.train_specs(self.setup.to_eager("as the oracle"), [spec])[0]

    def get_fallback_reason(self, *configs):
        """Return the reason that the preflight or a reference run rejects the JIT, or None."""
        if not self.setup.stacking:
            return self.setup.reason
        configs = [get_median_config(self.space) | config for config in configs or [{}]]
        try:
            for config in {
                compute_json_digest(
                    self.setup.stacking.get_program_params(candidate_config)
                ): candidate_config
                for candidate_config in configs
            }.values():
                operations.verify_against_reference(self.setup, config)
        except JitUnsupportedError as error:
            return str(error)
        return None


def load_result_weights(training_result):
    return safetensors.torch.load(training_result.files[WEIGHTS_FILE_NAME])


def assert_close(actual_result, expected_result, tolerance=1e-3):
    """Assert that the scores and learning curves are equal up to rounding error."""
    for actual_values, expected_values in (
        (actual_result.scores, expected_result.scores),
        (actual_result.curves, expected_result.curves),
    ):
        torch.testing.assert_close(actual_values, expected_values, rtol=tolerance, atol=1e-6)
