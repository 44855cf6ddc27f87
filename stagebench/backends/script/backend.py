"""The backend that calls a user's function or runs a user's command for each training."""

import pickle
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stagebench.backends.base import Backend
from stagebench.backends.script.command import Command
from stagebench.backends.script.jobs import FindChangesJob, ScriptJob
from stagebench.backends.script.runner import Script, Settings
from stagebench.cache.files import compute_file_digest
from stagebench.cache.keys import compute_package_digest
from stagebench.errors import BadInput, WorkerDiedError
from stagebench.execution.job_queue import JobQueue
from stagebench.execution.serialization import serialize_object
from stagebench.idea.module_state import ModuleOverrides
from stagebench.idea.notebook import generate_source_files
from stagebench.idea.sources import find_referenced_data_files
from stagebench.options import Options
from stagebench.records.base import ARMS, Arm, compute_json_digest
from stagebench.records.plan import ArmPlan, Metric, Plan, Revisions, Space
from stagebench.records.secrets import is_secret_name
from stagebench.records.space import as_space, count_configs
from stagebench.records.training import Dependencies, Dependency, Result, Spec
from stagebench.user_code import get_module_file, get_user_modules

FUNCTION_CODE = Dependency("function", "code")


@dataclass(frozen=True)
class ScriptArms:
    """The two scripts that `versus` compares, and their settings."""

    scripts: Mapping[Arm, Script]
    names: Mapping[Arm, str]
    arm_spaces: Mapping[Arm, Space]
    """The hyperparameters that each arm sweeps in addition to `Options.space`."""
    track: str
    metric: Metric
    settings: Settings
    overrides: ModuleOverrides
    revisions: Revisions | None = None


class ScriptBackend(Backend):
    """A backend whose trainings are each one call of a function, or one run of a command."""

    may_write_to_store = True

    def __init__(self, jobs: JobQueue, options: Options, arms: ScriptArms) -> None:
        super().__init__(jobs, options)
        self._arms = arms
        self._spaces = resolve_spaces(arms, options)
        self._code_dependencies = {
            arm: _compute_function_dependencies(script, arms.overrides)
            for arm, script in arms.scripts.items()
        }
        # Pickle the scripts separately from the job, so that a worker applies the overrides first.
        self._pickled_scripts = {arm: _pickle_script(arm, arms.scripts[arm]) for arm in ARMS}

    async def prepare(self) -> Plan:
        arms, script_digests = self._arms, self._compute_script_digests()
        code_digests = {
            arm: compute_json_digest(
                script_digests[arm], arms.metric.name, "" if arms.revisions else arm
            )
            for arm in ARMS
        }
        baseline_plan, idea_plan = (
            ArmPlan(
                name=arms.names[arm], code=self._compute_cache_key(arm), space=self._spaces[arm]
            )
            for arm in ARMS
        )
        return Plan(
            baseline=baseline_plan,
            idea=idea_plan,
            arms_digest=compute_json_digest(*code_digests.values()),
            revisions=arms.revisions,
            track=arms.track,
            model="own",
            data=compute_json_digest(arms.track, code_digests["baseline"]),
            preset="versus",
            metric=arms.metric,
            fixed_data=True,  # assumed, since the backend cannot inspect the script's data
        )

    def get_code_identity(self, plan: Plan) -> Sequence[str]:
        return list(self._compute_script_digests().values())

    async def train(self, specs: Sequence[Spec], output_directory: Path | None) -> Sequence[Result]:
        (spec,) = specs
        settings = replace(self._arms.settings, is_sequential=self.jobs.executor.worker_count == 1)
        job = ScriptJob(self._pickled_scripts[spec.arm], self._arms.overrides, spec, settings)
        try:
            training_result = await self.jobs.submit(job, output_directory)
        except WorkerDiedError as error:
            raise WorkerDiedError(f"the {spec} failed: {error}") from None
        return [
            replace(
                training_result,
                dependencies=self._code_dependencies[spec.arm] | training_result.dependencies,
            )
        ]

    async def find_changed_dependencies(
        self, arm: Arm, stored_dependencies: Sequence[Dependencies]
    ) -> list[list[Dependency]]:
        return await self.jobs.submit(
            FindChangesJob(stored_dependencies, self._code_dependencies[arm])
        )

    def _compute_cache_key(self, arm: Arm) -> str:
        """Return a digest of the inputs of `arm`, independent of the other arm and the sweep."""
        arms, script = self._arms, self._arms.scripts[arm]
        if isinstance(script, Command):
            unusual_spellings = {
                name: {value: text for value, text in text_by_value.items() if text != str(value)}
                for name, text_by_value in script.spelling.items()
                if name in self._spaces[arm]
            }
            script = replace(
                script,
                spelling={
                    name: spellings for name, spellings in unusual_spellings.items() if spellings
                },
            )
        # Two functions may share a digest, so the key includes `arm` unless there is a checkout.
        location = () if arms.revisions else (arm, str(Path.cwd()))
        score_names = arms.settings.validation, arms.settings.test, arms.metric.name
        script_digest = _compute_script_digest(script)
        return compute_json_digest(script_digest, location, score_names, compute_package_digest())

    def _compute_script_digests(self) -> dict[Arm, str]:
        settings, scripts = self._arms.settings, self._arms.scripts
        return {
            arm: compute_json_digest(
                _compute_script_digest(scripts[arm]), settings.validation, settings.test
            )
            for arm in ARMS
        }


def resolve_spaces(arms: ScriptArms, options: Options) -> dict[Arm, Space]:
    """Return each arm's space. A command sweeps only the names of its placeholders."""
    training_lengths = {
        name: length for name in ("epochs", "steps") if (length := getattr(options, name))
    }
    shared_space = as_space({**options.space, **training_lengths})
    spaces = {arm: shared_space | arms.arm_spaces[arm] for arm in ARMS}
    for arm, script in arms.scripts.items():
        arm_specific_names = arms.arm_spaces[arm].keys()
        if duplicate_names := shared_space.keys() & arm_specific_names:
            raise BadInput(f"{min(duplicate_names)} is in both the shared space and the {arm}'s")
        if secret_name := next(filter(is_secret_name, spaces[arm]), None):
            raise BadInput(f"hyperparameters are stored, so pass {secret_name} in the environment")
        if isinstance(script, Command):
            placeholder_names = script.parse_placeholders(arm, spaces[arm])
            if unused_names := arm_specific_names - placeholder_names:
                raise BadInput(f"the {arm}'s command has no {{{min(unused_names)}}} placeholder")
            spaces[arm] = {
                name: hyperparameter_values
                for name, hyperparameter_values in spaces[arm].items()
                if name in placeholder_names
            }
    if unused_names := shared_space.keys() - {*spaces["baseline"], *spaces["idea"]}:
        raise BadInput(f"neither command has a {{{min(unused_names)}}} placeholder")
    validation_name, test_name = arms.settings.validation, arms.settings.test
    if (
        test_name
        and validation_name in (None, test_name)
        and any(count_configs(space) > 1 for space in spaces.values())
    ):
        raise BadInput(
            f"tuning on {test_name} would bias the test score: "
            "specify another metric with --validation"
        )
    return spaces


def _pickle_script(arm: Arm, script: Script) -> bytes:
    try:
        return serialize_object(script)
    except (pickle.PicklingError, TypeError) as error:
        raise BadInput(f"the {arm}'s function cannot be pickled: {error}") from None


def _compute_script_digest(script: Script) -> str:
    """Return a digest of a command and its checkout, or of a function's code without its name."""
    if isinstance(script, Command):
        spelling = {
            name: sorted(text_by_value.values()) for name, text_by_value in script.spelling.items()
        }
        return compute_json_digest(
            script.text, spelling, script.checkout and script.checkout.digest
        )
    code_object = getattr(script, "__code__", None)
    if code_object is None:
        return type(script).__qualname__
    numeric_literals = [
        constant for constant in code_object.co_consts if isinstance(constant, int | float)
    ]
    closure_cells: Any = getattr(script, "__closure__", None) or ()
    bound_values = [
        *(cell.cell_contents for cell in closure_cells),
        *(getattr(script, "__defaults__", None) or ()),
    ]
    scalar_reprs = [
        repr(bound_value)
        for bound_value in bound_values
        if isinstance(bound_value, int | float | str | type)
    ]
    return compute_json_digest(
        code_object.co_code.hex(), code_object.co_names, numeric_literals, scalar_reprs
    )


def _compute_function_dependencies(script: Script, overrides: ModuleOverrides) -> Dependencies:
    """Return a digest of the function `script`, its references and the user's modules.

    Return {} if `script` is a command, since a command's file reads are traced.
    """
    if isinstance(script, Command):
        return {}
    module_files = sorted({Path(get_module_file(module)) for module in get_user_modules().values()})
    try:
        source_by_filename = generate_source_files(script)
    except BadInput:  # the source is unavailable, so treat the function as changed
        return {FUNCTION_CODE: uuid.uuid4().hex}
    dependency_files = filter(
        Path.is_file, module_files + find_referenced_data_files(source_by_filename.values(), "")
    )
    return {
        FUNCTION_CODE: compute_json_digest(
            source_by_filename, [*map(compute_file_digest, dependency_files)], overrides.identity
        )
    }
