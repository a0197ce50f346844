"""The logical plan: the order of a job's steps, their fusion, and the inputs that each one reads.

It does no I/O, so the coordinator and `podfold.testing.run` share it.
"""

import itertools
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass

from podfold.common.errors import JobError, RefusedError
from podfold.job.context import JobInputs
from podfold.job.loading import Program
from podfold.job.step import Pair, Step, StepResult
from podfold.job.validation.steps import get_step_inputs, validate_step
from podfold.schema.counters import Counters

type StepGenerator = Generator[Step, StepResult]


@dataclass(frozen=True)
class StepGroup:
    """Consecutive steps that run as one stage."""

    steps: Sequence[Step]
    step_number: int  # Of the last of `steps`, from 1.
    step_count: int | None  # Of the job. None in a generator job.
    cache_input: bool  # A later step may read the same input.


@dataclass(frozen=True, eq=False)
class StepOutput[Data]:
    """The output of a completed group. `data` is the representation that the stage runner reads back."""

    data: Data
    counters: Counters
    read_pairs: Callable[[], Iterator[Pair]]


def fuse_steps(
    steps: Sequence[Step], *, skips_records: bool, reducers_can_map: bool = True
) -> list[list[Step]]:
    """Split `steps` into groups with at most one shuffle each, which store only their last step's output.

    `skips_records` is true if the job may skip bad records. Unless `reducers_can_map`, no step is fused into
    the reduce tasks of the step before it.
    """
    referenced_steps = {
        source for step in steps for source in get_step_inputs(step) if isinstance(source, Step)
    }
    groups: list[list[Step]] = []
    for step in steps:
        can_fuse = (
            bool(groups)
            and step.inputs is None
            and groups[-1][-1] not in referenced_steps
            and not (step.reducer is not None and find_shuffle_step(groups[-1]))
            # A step that follows the shuffle would run in the reduce tasks.
            and (reducers_can_map or not find_shuffle_step(groups[-1]))
            # Skipping one step's bad record must not discard the previous step's output for other records.
            and not skips_records
        )
        if can_fuse:
            groups[-1].append(step)
        else:
            groups.append([step])
    return groups


def find_shuffle_step(steps: Sequence[Step]) -> Step | None:
    return next((step for step in steps if step.reducer is not None), None)


def list_input_paths(steps: Sequence[Step]) -> list[str]:
    """Return the paths among the `inputs` of `steps`."""
    sources = (source for step in steps for source in get_step_inputs(step))
    return [os.fspath(source) for source in sources if isinstance(source, str | os.PathLike)]


def advance_generator(generator: StepGenerator, result: StepResult | None) -> Step | None:
    """Send `result` to `generator`, and return the validated step that it yields, or None if it returns."""
    try:
        step = generator.send(result) if result else next(generator)
    except StopIteration:
        return None
    validate_step(step)
    return step


class StepPlanner[Data]:
    """Produces the step groups of `program` in order. Call `record_output` after running each group.

    `group_steps` fuses a list of steps. `get_next_step` advances a generator `steps`.
    """

    def __init__(
        self,
        program: Program,
        group_steps: Callable[[Sequence[Step]], list[list[Step]]],
        get_next_step: Callable[[StepGenerator, StepResult | None], Step | None] = advance_generator,
    ) -> None:
        self._get_next_step = get_next_step
        self._outputs: dict[object, StepOutput[Data]] = {}  # By Step, and by StepResult.
        self._default_source: Step | JobInputs = JobInputs.ALL
        self._last_result: StepResult | None = None
        self._groups = (
            self._iterate_listed_groups(program, group_steps(program))
            if isinstance(program, list)
            else self._iterate_generated_groups(program())
        )

    @property
    def last_output(self) -> StepOutput[Data]:
        """The output of the last completed group."""
        return self._outputs[self._last_result]

    def plan_next_group(self) -> StepGroup | None:
        """Return the next group, or None after the last one."""
        return next(self._groups, None)

    def resolve_inputs(self, group: StepGroup) -> list[JobInputs | str | StepOutput[Data]]:
        """Return the distinct inputs of the current `group`: the job's input, paths and earlier outputs."""
        inputs: list[JobInputs | str | StepOutput[Data]] = []
        for source in self._get_sources(group.steps[0]):
            if isinstance(source, JobInputs):
                inputs.append(source)
            elif isinstance(source, str | os.PathLike):
                inputs.append(os.fspath(source))
            elif source in self._outputs:
                inputs.append(self._outputs[source])
            else:
                raise JobError(
                    f"`inputs` of step {group.step_number} refers to a Step that has not run yet. "
                    "Yield that Step first."
                )
        return list(dict.fromkeys(inputs))

    def record_output(self, group: StepGroup, output: StepOutput[Data]) -> None:
        """Make `output` of the completed `group` available to later steps and to a generator `steps`."""
        self._default_source = group.steps[-1]
        self._last_result = StepResult(group.step_number, output.counters, output.read_pairs)
        self._outputs[group.steps[-1]] = self._outputs[self._last_result] = output

    def _iterate_listed_groups(self, steps: list[Step], groups: list[list[Step]]) -> Iterator[StepGroup]:
        for group, step_number in zip(groups, itertools.accumulate(map(len, groups)), strict=True):
            later_sources = [source for step in steps[step_number:] for source in get_step_inputs(step)]
            is_input_reused = any(source in later_sources for source in self._get_sources(group[0]))
            yield StepGroup(group, step_number, len(steps), cache_input=is_input_reused)

    def _iterate_generated_groups(self, generator: StepGenerator) -> Iterator[StepGroup]:
        step_number = 0
        while step := self._get_next_step(generator, self._last_result):
            step_number += 1
            # The inputs of later iterations are unknown, but they rarely read only the previous output.
            yield StepGroup(
                [step], step_number, None, cache_input=step_number == 1 or step.inputs is not None
            )
        if not step_number:
            raise RefusedError("`steps` yielded no Step. It must yield at least one.")

    def _get_sources(self, step: Step) -> Sequence[object]:
        return [self._default_source] if step.inputs is None else get_step_inputs(step)
