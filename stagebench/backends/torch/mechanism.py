"""Run `Idea.measure` and `Idea.check`. Each hook receives one unstacked model, on the CPU."""

from collections.abc import Mapping
from typing import Any

import torch

from stagebench.errors import BadInput, make_unknown_name_error
from stagebench.idea import weights
from stagebench.idea.base import overrides_hook
from stagebench.idea.loader import LoadedIdea, TrainingInstance
from stagebench.records.base import ARMS, Arm, Params
from stagebench.records.config import Config, set_progress
from stagebench.records.plan import TUNING_SEEDS
from stagebench.records.training import Spec
from stagebench.tracks.data import Batch
from stagebench.tracks.streams import Stream
from stagebench.user_code import describe_error

MAX_MEASURED_EXAMPLES = 2048


def measure_replica(
    loaded_idea: LoadedIdea, replica: TrainingInstance, batch: Batch, idea_config: Params
) -> dict[str, float]:
    """Return the idea's measurements of `replica.model`, which may belong to either arm."""
    idea = loaded_idea.create_idea("idea", replica.seed)
    neutral_config = {} if type(replica.idea) is type(idea) else idea.neutral
    config = Config({**idea_config, **neutral_config, **replica.values})
    step_count, epoch_count = replica.steps, replica.epochs
    set_progress(config, step=step_count, steps=step_count, epoch=epoch_count, epochs=epoch_count)
    examples = batch.rows(slice(MAX_MEASURED_EXAMPLES)).clone()
    with Stream(replica.seed, "measure"):
        return _to_floats("measure", idea.measure(replica.model.eval(), examples, config))


def measure_stored_model(
    loaded_idea: LoadedIdea, idea_config: Params, spec: Spec, weight_bytes: bytes | None
) -> dict[str, float] | str:
    """Return the measurements on test data, or the error message.

    The error is not raised, since one failing model must not prevent the verdict.
    """
    try:
        replica = loaded_idea.create_instance(spec.arm, spec.config, spec.seed)
        if weight_bytes is not None:
            weights.restore_weights(replica.model, weight_bytes)
        return measure_replica(loaded_idea, replica, replica.splits.test, idea_config)
    except (Exception, SystemExit) as error:
        return f"the {spec}: {describe_error(error).splitlines()[0]}"


def find_measurable_arms(loaded_idea: LoadedIdea, configs: Mapping[Arm, Params]) -> list[Arm]:
    """Return the arms on whose untrained models `Idea.measure` succeeds.

    This exposes an error in `Idea.measure` before any training.
    """
    idea_class = loaded_idea.arms["idea"]
    measurements: dict[Arm, dict[str, float]] = {}
    arms = ARMS if overrides_hook(idea_class, "measure") else ()
    for arm in arms:
        errors = []
        for seed in TUNING_SEEDS:
            replica = loaded_idea.create_instance(arm, configs[arm], seed)
            try:
                measurements[arm] = measure_replica(
                    loaded_idea, replica, replica.splits.validation, configs["idea"]
                )
                break
            except Exception as error:
                errors.append(error)
        # The baseline may lack the component that the idea adds and measures.
        if arm not in measurements and (
            arm == "idea" or any(claim.against for claim in idea_class.claims)
        ):
            raise errors[0]
    for claim in idea_class.claims:
        if claim.name not in measurements.get("idea", {}):
            raise make_unknown_name_error(
                "measurement in a claim:", claim.name, measurements.get("idea", {})
            )
    return list(measurements)


def run_math_check(loaded_idea: LoadedIdea) -> dict[str, float]:
    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with Stream(0, "check"):
            return _to_floats("check", loaded_idea.create_idea("idea", 0).check())
    finally:
        torch.set_default_dtype(default_dtype)


def _to_floats(hook_name: str, hook_result: Any) -> dict[str, float]:
    if not isinstance(hook_result, Mapping):
        raise BadInput(f"{hook_name}() must return a dict, got {type(hook_result).__name__}")
    tensors_by_name = {
        str(measurement_name): torch.as_tensor(raw_value, dtype=torch.float64)
        for measurement_name, raw_value in hook_result.items()
    }
    for measurement_name, tensor in tensors_by_name.items():
        if tensor.numel() != 1:
            raise BadInput(
                f"{hook_name}() must return a scalar for {measurement_name}, "
                f"got shape {tuple(tensor.shape)}"
            )
    return {measurement_name: tensor.item() for measurement_name, tensor in tensors_by_name.items()}
