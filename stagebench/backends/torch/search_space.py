"""Each arm's search space, from the track's and ideas' declarations and the user's options."""

from stagebench.backends.torch.setup import Declaration
from stagebench.errors import BadInput
from stagebench.options import Options
from stagebench.records.base import ARMS, Arm
from stagebench.records.plan import Dimension, Range, Space
from stagebench.records.space import as_space, get_median_config, override_space

REFERENCE_LEARNING_RATES = (0.001, 0.003, 0.01)


def build_arm_spaces(declaration: Declaration, options: Options) -> dict[Arm, Space]:
    """Return each arm's search space.

    Both arms sweep the track's hyperparameters, and any that both declare, over equal values.
    """
    merged_space = (
        declaration.shared | declaration.arm_spaces["baseline"] | declaration.arm_spaces["idea"]
    )
    shared_names = list(declaration.shared)
    if (
        "epochs" in merged_space and "epochs" not in shared_names
    ):  # an idea's epochs replace a track's steps
        shared_names[shared_names.index("steps")] = "epochs"
    # An idea's `lr` values extend the baseline's values and must not replace them.
    learning_rate_dimensions = [
        space["lr"]
        for space in (declaration.shared, *declaration.arm_spaces.values())
        if "lr" in space
    ]
    if all(isinstance(dimension, tuple) for dimension in learning_rate_dimensions):
        merged_space |= as_space(
            {
                "lr": [
                    learning_rate
                    for dimension in learning_rate_dimensions
                    for learning_rate in dimension
                ]
            }
        )
    if options.preset == "reference":
        merged_space = override_space(
            merged_space | {"lr": REFERENCE_LEARNING_RATES}, declaration.reference
        )
    elif options.preset == "quick":
        merged_space = _apply_quick_preset(merged_space)
    merged_space = override_space(
        merged_space,
        {
            parameter_name: dimension
            for parameter_name, dimension in options.space.items()
            if parameter_name in merged_space
        },
    )
    arm_spaces = {
        arm: {
            parameter_name: merged_space[parameter_name]
            for parameter_name in (*shared_names, *declaration.arm_spaces[arm])
        }
        for arm in ARMS
    }
    for arm, learning_rate_space in declaration.learning_rates.items():
        if learning_rate_space and "lr" not in options.space:
            arm_spaces[arm] |= (
                {"lr": _get_middle_learning_rates(learning_rate_space["lr"])}
                if options.preset == "quick"
                else learning_rate_space
            )
    return {arm: _apply_length_options(space, options) for arm, space in arm_spaces.items()}


def _get_length_name(space: Space) -> str:
    """Return the key of the training length. With `epochs`, `steps` is a normal hyperparameter."""
    return "epochs" if "epochs" in space else "steps"


def _apply_length_options(space: Space, options: Options) -> Space:
    if options.steps and "steps" in space and "epochs" in space:
        raise BadInput(
            "steps is the name of one of this study's own hyperparameters: set its values with "
            f"--space steps=N, or rename the hyperparameter to use steps={options.steps} "
            "as the training length"
        )
    for option_name, training_length in (("epochs", options.epochs), ("steps", options.steps)):
        if training_length:
            length_name = _get_length_name(space)
            return {
                option_name if parameter_name == length_name else parameter_name: (training_length,)
                if parameter_name == length_name
                else dimension
                for parameter_name, dimension in space.items()
            }
    return space


def _apply_quick_preset(space: Space) -> Space:
    """Reduce `space` to its median config, two learning rates and 1/5 of the training length."""
    median_config, length_name = get_median_config(space), _get_length_name(space)
    reduced_space = as_space(
        median_config | {length_name: max(1, int(median_config[length_name]) // 5)}
    )
    return reduced_space | {"lr": _get_middle_learning_rates(space["lr"])}


def _get_middle_learning_rates(learning_rates: Dimension) -> Dimension:
    median_learning_rate = get_median_config({"lr": learning_rates})["lr"]
    if isinstance(learning_rates, Range):
        return (median_learning_rate,)
    median_index = learning_rates.index(median_learning_rate)
    return learning_rates[median_index : median_index + 2]
