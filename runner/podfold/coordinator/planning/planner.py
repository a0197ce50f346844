"""The physical plan: the input splits, the partitions and the destination of each stage."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from podfold.common.errors import JobError
from podfold.common.limits import KIB, MAX_PARTITIONS, MIB
from podfold.coordinator.output.directory import DATA_DIRECTORY, STAGING_DIRECTORY
from podfold.coordinator.output.journal import JournaledStage
from podfold.coordinator.planning.inputs import InputResolver
from podfold.coordinator.planning.program_loader import JobProgramLoader
from podfold.coordinator.planning.steps import (
    StepGroup,
    StepOutput,
    StepPlanner,
    find_shuffle_step,
    fuse_steps,
    list_input_paths,
)
from podfold.formats.split_planning import build_sample_split, plan_splits
from podfold.job.aggregates import Aggregate
from podfold.job.context import JobInputs
from podfold.job.serialization import serialize_steps
from podfold.job.step import Pair, Step
from podfold.job.streaming import StreamingStep
from podfold.schema.files import FileInfo, FileSplit, InputSplit, SplitFormatName
from podfold.schema.formats import INTERMEDIATE_FORMAT, TEXT_FORMAT
from podfold.schema.journal import InputFingerprint, RunInputs, StagePlan
from podfold.schema.process_config import CoordinatorConfig
from podfold.schema.tasks import OutputTarget
from podfold.storage import urls
from podfold.storage.registry import StoreRegistry

# Below this input size, a second reduce task costs more time than it saves.
SINGLE_PARTITION_INPUT_BYTES = MIB

# Bounds the cost of retrying a reduce task, and the size of its part file.
MAX_PARTITION_BYTES = 256 * MIB

# Prevents a large cluster from splitting a small result into a thousand files.
MIN_PARTITION_BYTES = 64 * KIB

# Enough for balanced key ranges, even if the input is already sorted.
SAMPLE_POINTS_PER_PARTITION = 16

# Each sample point is one request to the store, and a single task makes all of them.
MAX_SAMPLE_POINTS = 1000

# A stage number starts with the epoch that planned it, so the number of a lost plan is never reused.
STAGES_PER_EPOCH = 1_000_000


@dataclass(frozen=True)
class ExecutableStage:
    plan: StagePlan
    program: bytes  # From `serialize_steps`. Unlike the plan, it is not journaled.


class Planner:
    """Plans a job's stages one at a time, because a stage depends on the results of those before it."""

    def __init__(self, config: CoordinatorConfig, stores: StoreRegistry, loader: JobProgramLoader) -> None:
        self.input_resolver = InputResolver(config, stores)
        self.read_new_dependencies = loader.read_new_dependencies
        self.run_inputs: RunInputs | None = None
        self._spec = config.spec
        self._slot_count = config.expected_slots
        self._reducers_can_map = config.reducers_can_map
        self._output_url = urls.normalize_url(config.spec.output.path)
        self._stores = stores
        self._loader = loader
        self._epoch = 0
        self._step_planner: StepPlanner[Sequence[FileInfo]] | None = None
        # The state of the stage that `plan_next_stage` returned last.
        self._stage_index = 0
        self._group: StepGroup | None = None  # None for the export stage.
        self._program = b""
        self._plan: StagePlan | None = None

    def start_run(self, run_inputs: RunInputs, epoch: int) -> None:
        """Set the code and the input files to plan for, and the `epoch` that numbers new stages."""
        self.run_inputs, self._epoch = run_inputs, epoch

    def plan_next_stage(
        self, completed_stages: Sequence[JournaledStage], journaled_plan: StagePlan | None = None
    ) -> ExecutableStage:
        """Return the stage that follows `completed_stages`. The first call loads the job's code.

        Call this for every stage in order, also when resuming: a generator `steps` must receive every result
        again. If the journal has the stage, `journaled_plan` is reused and no input is listed. A repeated
        call returns the same stage.
        """
        if self._step_planner is None:
            self._step_planner = self._create_step_planner(is_resumed=journaled_plan is not None)
            self._start_next_group(self._step_planner)
        if len(completed_stages) != self._stage_index:
            assert len(completed_stages) == self._stage_index + 1, "A stage was skipped."
            self._record_stage(self._step_planner, completed_stages[-1])
        self._plan = journaled_plan or self._plan or self._build_plan(self._step_planner, completed_stages)
        # The export stage has the number of the last step.
        step_number = self._group.step_number if self._group else completed_stages[-1].plan.step
        if self._plan.step != step_number:
            raise JobError(
                "The job was resumed, but `steps` did not yield the same steps as before. It must depend "
                "only on the results of its steps, not on random numbers or the time."
            )
        return ExecutableStage(self._plan, self._program)

    def _create_step_planner(self, *, is_resumed: bool) -> StepPlanner[Sequence[FileInfo]]:
        assert self.run_inputs is not None, "start_run was not called."
        program = self._loader.load_program(self.run_inputs.bundle)
        if isinstance(program, list) and not is_resumed:
            # Report an invalid path now, not after hours of earlier steps.
            self.input_resolver.list_files(list_input_paths(program[1:]))
        group_steps = partial(
            fuse_steps,
            skips_records=self._spec.input.max_bad_records > 0,
            reducers_can_map=self._reducers_can_map,
        )
        return StepPlanner(program, group_steps, self._loader.get_next_step)

    def _start_next_group(self, step_planner: StepPlanner[Sequence[FileInfo]]) -> None:
        self._group = group = step_planner.plan_next_group()
        self._program = self._loader.serialize_steps(group.steps) if group else serialize_steps([Step()])

    def _record_stage(self, step_planner: StepPlanner[Sequence[FileInfo]], stage: JournaledStage) -> None:
        """Advance past the completed `stage`. After a sampling stage, the same group runs next."""
        assert self._group is not None, "No stage follows the export stage."
        self._stage_index += 1
        self._plan = None
        if stage.plan.purpose != "sample":
            files, counters = stage.files or (), stage.summary.counters if stage.summary else {}
            output = StepOutput[Sequence[FileInfo]](
                files, counters, partial(_read_pairs, self._stores, files)
            )
            step_planner.record_output(self._group, output)
            self._start_next_group(step_planner)

    def _build_plan(
        self, step_planner: StepPlanner[Sequence[FileInfo]], completed_stages: Sequence[JournaledStage]
    ) -> StagePlan:
        stage_number = self._epoch * STAGES_PER_EPOCH + len(completed_stages)
        previous_stage = completed_stages[-1] if completed_stages else None
        if not (group := self._group):
            return self._build_export_plan(
                stage_number, completed_stages[-1].plan.step, step_planner.last_output.data
            )
        plan = self._build_step_plan(stage_number, group, step_planner.resolve_inputs(group))
        if previous_stage and previous_stage.plan.purpose == "sample" and previous_stage.summary:
            return replace(
                plan, bounds=previous_stage.summary.bounds, partitions=previous_stage.plan.partitions
            )
        shuffle_step = find_shuffle_step(group.steps)
        needs_sampling = shuffle_step is not None and shuffle_step.total_order and plan.partitions > 1
        return _build_sampling_plan(plan) if needs_sampling else plan

    def _build_step_plan(
        self,
        stage_number: int,
        group: StepGroup,
        inputs: Sequence[JobInputs | str | StepOutput[Sequence[FileInfo]]],
    ) -> StagePlan:
        shuffle_step = find_shuffle_step(group.steps)
        has_combiner = shuffle_step is not None and _has_combiner(shuffle_step)
        splits, fingerprints = self._plan_splits(
            inputs, is_sort_only=shuffle_step is not None and not has_combiner
        )
        is_final = group.step_number == group.step_count
        return StagePlan(
            number=stage_number,
            step=group.step_number,
            step_count=group.step_count,
            splits=splits,
            partitions=self._get_partition_count(shuffle_step, splits) if shuffle_step else 0,
            destination=self._build_destination(stage_number, is_final=is_final),
            final=is_final,
            cache_input=group.cache_input,
            has_combiner=has_combiner,
            input_fingerprints=fingerprints,
        )

    def _build_export_plan(self, stage_number: int, step_number: int, files: Sequence[FileInfo]) -> StagePlan:
        """Plan the stage that converts `files`, the pairs of a generator's last step, to the job's output."""
        return StagePlan(
            number=stage_number,
            purpose="export",
            step=step_number,
            splits=tuple(InputSplit((FileSplit(file, INTERMEDIATE_FORMAT, 0, file.size),)) for file in files),
            partitions=0,
            destination=self._build_destination(stage_number, is_final=True),
            final=True,
        )

    def _plan_splits(
        self, inputs: Sequence[JobInputs | str | StepOutput[Sequence[FileInfo]]], *, is_sort_only: bool
    ) -> tuple[tuple[InputSplit, ...], tuple[InputFingerprint, ...]]:
        """Return the splits of `inputs`, and the fingerprint of each path among them."""
        assert self.run_inputs is not None
        record_files: dict[FileInfo, None] = {}
        pair_files: dict[FileInfo, None] = {}
        fingerprints = []
        for source in inputs:
            if isinstance(source, StepOutput):
                pair_files |= dict.fromkeys(source.data)
            elif isinstance(source, str):
                files = self.input_resolver.list_files([source])
                fingerprints.append(self.input_resolver.compute_input_fingerprint(source, files))
                record_files |= dict.fromkeys(files)
            else:
                record_files |= dict.fromkeys(self.run_inputs.inputs)
        # Streaming commands receive raw lines, regardless of the file extension.
        record_format: SplitFormatName | None = TEXT_FORMAT if self._spec.code.streaming else None
        files_by_format: list[tuple[SplitFormatName | None, list[FileInfo]]] = [
            (record_format, list(record_files)),
            (INTERMEDIATE_FORMAT, list(pair_files)),
        ]
        splits = tuple(
            split
            for format_name, files in files_by_format
            for split in plan_splits(
                files, self._spec.input, self._slot_count, format=format_name, is_sort_only=is_sort_only
            )
        )
        # An empty input still gets one task, so that a part file is written and `close()` is called.
        return splits or (InputSplit(()),), tuple(fingerprints)

    def _get_partition_count(self, shuffle_step: Step, splits: Sequence[InputSplit]) -> int:
        return (
            shuffle_step.partitions
            or self._spec.partitions
            or compute_default_partition_count(sum(split.size for split in splits), self._slot_count)
        )

    def _build_destination(self, stage_number: int, *, is_final: bool) -> OutputTarget:
        staging_url = urls.join_url(self._output_url, STAGING_DIRECTORY, str(stage_number))
        if is_final:
            output_spec = self._spec.output
            return OutputTarget(self._output_url, staging_url, output_spec.format, output_spec.compression)
        data_url = urls.join_url(self._output_url, DATA_DIRECTORY, str(stage_number))
        return OutputTarget(data_url, staging_url, INTERMEDIATE_FORMAT)


def compute_default_partition_count(input_bytes: int, slot_count: int) -> int:
    """Return a multiple of `slot_count` if the limits allow, so that no slot is idle in the last wave."""
    if input_bytes < SINGLE_PARTITION_INPUT_BYTES:
        return 1
    slot_count = max(1, slot_count)
    wave_count = math.ceil(input_bytes / (slot_count * MAX_PARTITION_BYTES))
    return min(wave_count * slot_count, input_bytes // MIN_PARTITION_BYTES, MAX_PARTITIONS)


def _has_combiner(step: Step) -> bool:
    if isinstance(step.reducer, Aggregate) and step.reducer.has_combiner:
        return True
    return (step.code.combiner if isinstance(step, StreamingStep) else step.combiner) is not None


def _build_sampling_plan(plan: StagePlan) -> StagePlan:
    """Plan the stage that samples the input of `plan` to find its key ranges."""
    sample_point_count = min(plan.partitions * SAMPLE_POINTS_PER_PARTITION, MAX_SAMPLE_POINTS)
    splits = (build_sample_split(plan.splits, sample_point_count),)
    return replace(plan, purpose="sample", splits=splits, destination=None, final=False, cache_input=False)


def _read_pairs(stores: StoreRegistry, files: Sequence[FileInfo]) -> Iterator[Pair]:
    # Importing pyarrow takes longer than all other work of a small job's coordinator.
    from podfold.formats.intermediate import read_pairs

    for file in files:
        yield from read_pairs(stores.get_store(file.url), file)
