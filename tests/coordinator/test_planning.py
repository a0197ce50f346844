"""Step fusion and stage planning."""

import pytest

from podfold import Identity, JobError, RefusedError, Step, Sum, task
from podfold.common.limits import GIB, MAX_PARTITIONS, MIB
from podfold.coordinator.output.cleanup import list_part_urls
from podfold.coordinator.output.journal import JournaledStage
from podfold.coordinator.planning.planner import Planner, compute_default_partition_count
from podfold.coordinator.planning.steps import fuse_steps
from podfold.schema.files import FileInfo
from podfold.schema.journal import StageSummary
from podfold.storage.registry import StoreRegistry
from tests.coordinator.launch_helpers import FakeProgramLoader, create_config


def format_groups(groups):
    """Return one word per group, with "m" for a map-only step and "R" for a step with a reducer."""
    return " ".join("".join("m" if step.reducer is None else "R" for step in group) for group in groups)


@pytest.mark.parametrize("expected_groups", ["mm", "mRm", "R R", "mRmm Rm"])
def test_map_only_steps_are_fused_with_an_adjacent_shuffle(expected_groups):
    steps = [Step(reducer=Sum() if letter == "R" else None) for letter in expected_groups.replace(" ", "")]
    assert format_groups(fuse_steps(steps, skips_records=False)) == expected_groups


def test_step_is_not_fused_if_its_output_is_referenced_or_records_may_be_skipped():
    first = Step()
    assert (
        format_groups(fuse_steps([first, Step(), Step(inputs=[first]), Step()], skips_records=False))
        == "m m mm"
    )
    assert format_groups(fuse_steps([Step(), Step(reducer=Sum())], skips_records=True)) == "m R"


@pytest.mark.parametrize(
    ("input_bytes", "slot_count", "expected_count"),
    [
        (0, 8, 1),
        (MIB - 1, 8, 1),
        (MIB, 8, 8),
        (2 * GIB, 8, 8),
        (2 * GIB + 1, 8, 16),
        (1 << 60, 8, MAX_PARTITIONS),
    ],
)
def test_default_partition_count(input_bytes, slot_count, expected_count):
    assert compute_default_partition_count(input_bytes, slot_count) == expected_count


def create_planner(directory, program, epoch=1, **spec_fields):
    config = create_config(directory, **spec_fields)
    planner = Planner(config, StoreRegistry(), FakeProgramLoader(config, program))
    planner.start_run(planner.input_resolver.get_run_inputs(), epoch)
    return planner


def complete_stage(plan, counters):
    """Return the journal's state of a stage that has run `plan` and written its files."""
    files = tuple(FileInfo(url, 10, "v") for url in list_part_urls(plan))
    return JournaledStage(plan, summary=StageSummary(counters, bounds=(b"m",)), files=files)


@pytest.fixture
def plan_program(tmp_path):
    """Return a function that plans all stages of a program. The counter `remaining` counts down from 1."""

    def plan_program(program, **spec_fields):
        planner = create_planner(tmp_path, program, **spec_fields)
        stages = []
        while not (stages and stages[-1].plan.final):
            stages.append(
                complete_stage(planner.plan_next_stage(stages).plan, {"remaining": 1 - len(stages)})
            )
        return [stage.plan for stage in stages]

    return plan_program


def list_split_formats(plan):
    return [file_split.format for split in plan.splits for file_split in split.file_splits]


def test_repeated_call_returns_the_same_stage_without_listing_again(tmp_path):
    (extra_input := tmp_path / "more.txt").write_text("a")
    planner = create_planner(tmp_path, [Step(inputs=extra_input)])
    stage = planner.plan_next_stage([])
    extra_input.unlink()
    assert planner.plan_next_stage([]) == stage


def test_resumed_run_reuses_journaled_plans_and_numbers_new_stages_by_its_epoch(plan_program, tmp_path):
    (extra_input := tmp_path / "more.txt").write_text("a")
    steps = [Step(reducer=Sum(), inputs=extra_input), Step(reducer=Sum())]
    first_plan, second_plan = plan_program(steps)
    extra_input.unlink()
    planner = create_planner(tmp_path, steps, epoch=2)
    assert planner.plan_next_stage([], first_plan).plan == first_plan
    new_plan = planner.plan_next_stage([complete_stage(first_plan, {})]).plan
    assert new_plan.splits == second_plan.splits
    assert new_plan.number > second_plan.number


def test_resumed_generator_must_yield_the_same_steps(plan_program, tmp_path):
    def steps():
        result = yield Step()
        if result.counters["remaining"]:
            yield Step()

    first_plan, second_plan, _ = plan_program(steps)
    planner = create_planner(tmp_path, steps, epoch=2)
    planner.plan_next_stage([], first_plan)
    with pytest.raises(JobError, match="did not yield the same steps"):
        planner.plan_next_stage([complete_stage(first_plan, {"remaining": 0})], second_plan)


@pytest.mark.parametrize(("reducer", "has_combiner"), [(Sum(), True), (Identity(), False)])
def test_plan_has_a_combiner_if_the_aggregate_does(plan_program, reducer, has_combiner):
    [plan] = plan_program([Step(reducer=reducer)])
    assert plan.has_combiner == has_combiner


def test_step_partitions_override_job_partitions(plan_program):
    plans = plan_program([Step(reducer=Sum(), partitions=3), Step(reducer=Sum())], partitions=5)
    assert [plan.partitions for plan in plans] == [3, 5]
    assert [plan.destination.format for plan in plans] == ["pairs", "text"]


@pytest.mark.parametrize(("partitions", "purposes"), [(1, ["step"]), (2, ["sample", "step"])])
def test_total_order_is_sampled_unless_there_is_one_partition(plan_program, partitions, purposes):
    plans = plan_program([Step(reducer=Identity(), total_order=True, partitions=partitions)])
    assert [plan.purpose for plan in plans] == purposes
    assert len(plans[-1].bounds) == partitions - 1


def test_inputs_are_merged_and_an_input_that_is_read_again_is_cached(plan_program, tmp_path):
    first = Step(reducer=Sum(), partitions=2)
    (tmp_path / "more.csv").write_text("a\n1\n")
    plans = plan_program([first, Step(inputs=[first, task.inputs, first, tmp_path / "more.csv"])])
    assert list_split_formats(plans[1]) == ["text", "csv", "pairs", "pairs"]
    assert [plan.cache_input for plan in plans] == [True, False]


def test_a_generator_ends_with_one_export_task_for_each_part(plan_program):
    def steps():
        result = yield Step(reducer=Sum(), partitions=3)
        while result.counters["remaining"]:
            result = yield Step(reducer=Sum(), partitions=3, inputs=result)

    plans = plan_program(steps)
    assert [(plan.purpose, plan.step) for plan in plans] == [("step", 1), ("step", 2), ("export", 2)]
    assert (len(plans[-1].splits), plans[-1].partitions) == (3, 0)


def test_a_later_steps_missing_path_is_refused_before_the_first_plan(plan_program):
    with pytest.raises(RefusedError, match="nowhere"):
        plan_program([Step(reducer=Sum()), Step(inputs="nowhere")])


def yield_no_step():
    yield from ()


def raise_after_first_step():
    yield Step()
    raise ValueError("no centroids")


def read_step_that_has_not_run():
    yield Step(inputs=Step())


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (yield_no_step, "yielded no Step"),
        (raise_after_first_step, "ValueError: no centroids"),
        (read_step_that_has_not_run, "not run"),
    ],
)
def test_generator_errors_are_reported(plan_program, steps, message):
    with pytest.raises(JobError, match=message):
        plan_program(steps)
