"""A harness that runs the real map and reduce tasks of one stage sequentially, on local files."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from podfold.common.limits import MIB
from podfold.engine.context import TaskEnvironment
from podfold.engine.tasks import run_map, run_reduce
from podfold.formats.intermediate import read_pairs
from podfold.formats.split_planning import build_sample_split, plan_splits
from podfold.job.serialization import serialize_steps
from podfold.schema.counters import sum_counters
from podfold.schema.spec import Code, InputSpec, JobSpec, OutputSpec
from podfold.schema.tasks import MapTask, OutputTarget, ReduceTask, Stage
from podfold.storage.listing import find_files
from podfold.storage.registry import StoreRegistry


@dataclass
class StageHarness:
    directory: Path
    steps: list
    partitions: int = 1
    memory_bytes: int = 512 * MIB
    format: str = "pairs"
    compress: bool = False
    input_options: dict = field(default_factory=dict)

    def __post_init__(self):
        self.directory = Path(tempfile.mkdtemp(dir=self.directory))
        input_spec = InputSpec([str(self.directory / "in")], **self.input_options)
        self.spec = JobSpec(Code(inline=""), input_spec, OutputSpec(str(self.directory / "out")))
        self.stores = StoreRegistry(self.spec)
        self.results = []

    def run(self, *texts):
        """Run the stage with one input file per item of `texts`. Return each part file's pairs or bytes."""
        self.run_map_tasks(*texts)
        return self.run_reduce_tasks()

    def run_map_tasks(self, *texts):
        (self.directory / "in").mkdir()
        for index, text in enumerate(texts):
            (self.directory / "in" / f"{index}.txt").write_bytes(
                text.encode() if isinstance(text, str) else text
            )
        splits = plan_splits(find_files(self.stores, self.spec.input.paths), self.spec.input, 1)
        program, bounds = serialize_steps(self.steps), ()
        if any(step.total_order for step in self.steps):
            environment = self._create_environment(Stage(0, program, self.partitions, None))
            bounds = run_map(environment, MapTask("sample", 0, build_sample_split(splits, 8)))[0].bounds
        output_directory = self.spec.output.path
        self.stage = Stage(
            1,
            program,
            self.partitions,
            OutputTarget(output_directory, f"{output_directory}/_podfold", self.format),
            bounds,
        )
        results = [
            run_map(self._create_environment(self.stage), MapTask("map", index, split))
            for index, split in enumerate(splits)
        ]
        self.results += [result for result, _ in results]
        self.map_outputs = [output for _, output in results]

    def run_reduce_tasks(self):
        for index in range(self.partitions):
            segments = [
                map_output.get_segment(index)._replace(map_attempt=f"map-{map_index}")
                for map_index, map_output in enumerate(self.map_outputs)
            ]
            self.results.append(
                run_reduce(self._create_environment(self.stage), ReduceTask("reduce", index), segments)
            )
        store = self.stores.get_store(self.spec.output.path)
        files = [store.complete(result.file) for result in self.results if result.file]
        if self.format == "pairs":
            return [list(read_pairs(store, file)) for file in files]
        return [store.get(file.url) for file in files]

    @property
    def counters(self):
        return sum_counters(result.counters for result in self.results)

    def _create_environment(self, stage):
        scratch_directory = Path(tempfile.mkdtemp(dir=self.directory))
        return TaskEnvironment(
            scratch_directory,
            self.memory_bytes,
            self.compress,
            stage=stage,
            spec=self.spec,
            stores=self.stores,
        )
