import linecache
import re

import pytest

from podfold import RefusedError
from podfold.job.loading import import_job_in_process, resolve_program
from podfold.job.validation.job_file import lint_job_source
from podfold.job.validation.steps import validate_spec
from tests.cli_helpers import run_job_file, write_file
from tests.job.spec_builders import build_spec

MAPPER = "from podfold import *\ndef mapper(key, value): yield key, value\n"
MAPPER_AND_REDUCER = MAPPER + "def reducer(key, values): yield key, 1\n"


@pytest.fixture
def load_job(tmp_path):
    def load_source(source):
        (tmp_path / "my_job.py").write_text(source)
        with import_job_in_process(tmp_path / "my_job.py") as module:
            return resolve_program(module)

    yield load_source
    linecache.cache.pop("my_job.py", None)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def map(k, v): yield k, v", "my_job.py, line 1: nothing uses `map`. Did you mean `mapper`?"),
        ("class Mapper: pass", "Did you mean `mapper`?"),
        (MAPPER + "def reduce(k, v): yield k, v", "line 3: nothing uses `reduce`. Did you mean `reducer`?"),
        (MAPPER + "def reduccer(k, v): yield k, v\ncombiner = reduccer", "Did you mean `reducer`?"),
        (MAPPER + "def reduce_words(k, v): yield k, v", "Did you mean `reducer`?"),
        (MAPPER + "reduce = Sum()", "Did you mean `reducer`?"),
        (MAPPER_AND_REDUCER + "combine = reducer", "Did you mean `combiner`?"),
        (MAPPER_AND_REDUCER + "def partitionner(k, n): return 0", "Did you mean `partitioner`?"),
        (MAPPER_AND_REDUCER + "partition = 4", "Did you mean `partitions`?"),
        (MAPPER_AND_REDUCER + "sort_value = True", "Did you mean `sort_values`?"),
        (MAPPER_AND_REDUCER + "pipeline = [Step(mapper), Step(mapper)]", "Did you mean `steps`?"),
        ("x = 1", "defines none of"),
        (MAPPER + "reducer = Sum", "Add parentheses: Sum()"),
        (MAPPER + "reducer = sum", "Use podfold.Sum()"),
        (MAPPER + "reducer = 'sum'", "It must be a function: def reducer(key, values)"),
        (MAPPER + "combiner = Sum()", "a `combiner` but no `reducer`"),
        (MAPPER_AND_REDUCER + "combiner = Mean()", "Mean() can only be the reducer"),
        (MAPPER + "reducer = Sum()\ncombiner = mapper", "determines its own combiner"),
        (MAPPER + "reducer = Sum()\nsort_values = True", "`sort_values` has no effect with Sum()"),
        (MAPPER + "total_order = True", "add `reducer = podfold.Identity()`"),
        (
            MAPPER_AND_REDUCER + "total_order = True\npartitioner = max",
            "`total_order` and `partitioner` are mutually exclusive",
        ),
        (
            MAPPER_AND_REDUCER + "partition_by = len\npartitioner = max",
            "`partitioner` and `partition_by` are mutually exclusive",
        ),
        (MAPPER + "batch_mapper = len", "`mapper` and `batch_mapper` are mutually exclusive"),
        (MAPPER_AND_REDUCER + "partitions = 0", "Expected an int from 1 to 100,000"),
        (MAPPER_AND_REDUCER + "partitions = 10**6", "Expected an int from 1 to 100,000"),
        (MAPPER_AND_REDUCER + "partitions = '4'", "`partitions` is '4'"),
        (MAPPER_AND_REDUCER + "inputs = [1]", "`inputs` is [1]"),
        (
            "def mapper(line): yield line, 1",
            "line 1: `mapper` takes (line), but it is called as mapper(key, value)",
        ),
        (MAPPER_AND_REDUCER + "def partitioner(key): return 0", "called as partitioner(key, partitions)"),
        ("async def mapper(k, v): yield k, v", "`mapper` is async"),
        (
            "def mapper(k, v):\n yield k, v\n return [(k, v)]",
            "line 3: `mapper` is a generator that also returns",
        ),
        (
            "def mapper(k, v):\n if k: return k, v\n yield k, v",
            "line 2: `mapper` is a generator that also returns",
        ),
        ("class mapper:\n def map(self, k, v): pass", "needs a method __call__(self, key, value)"),
        ("class mapper:\n def __init__(s, a): pass\n def __call__(s, k, v): pass", "called as mapper()"),
        (
            "class mapper:\n def __call__(s, k, v): pass\n def close(s):\n  yield 1, 1\n  return [(2, 2)]",
            "`mapper.close` is a generator that also returns",
        ),
        (
            "class M:\n def __call__(s, k, v): pass\n def close(s, reason): pass\nmapper = M()",
            "`mapper.close` takes (reason)",
        ),
        (
            "import functools\nclass M:\n def __call__(s, k, v): pass\nmapper = functools.partial(M)",
            "Pass an instance: M(…)",
        ),
        (
            "class reducer:\n def __call__(s, k, v): pass\n def close(s): pass\ncombiner = reducer",
            "`combiner` has a close() method",
        ),
        (
            MAPPER_AND_REDUCER + "def combiner(k, v): pass\nsteps = [Step(mapper, combiner, reducer)]",
            "are swapped",
        ),
        (
            MAPPER_AND_REDUCER + "sort_values = True\nsteps = [Step(mapper, reducer)]",
            "line 4: `sort_values` has no effect in a job with `steps`",
        ),
        (MAPPER + "steps = mapper", "Write Step(mapper, reducer)"),
        ("steps = []", "a list of one Step or more"),
        (MAPPER + "def steps(): return [Step(mapper)]", "a function that yields Steps"),
        (MAPPER + "steps = [Step(mapper), mapper]", "Step 2: <function mapper"),
        (MAPPER + "steps = [Step(Sum())]", "Write reducer=Sum()"),
        (
            MAPPER + "a = Step(mapper)\nsteps = [Step(inputs=a), a]",
            "Step 1: `inputs` names a Step that does not",
        ),
    ],
)
def test_invalid_job_is_refused_with_a_remedy(load_job, source, message):
    with pytest.raises(RefusedError, match=re.escape(message)):
        load_job(source)


@pytest.mark.parametrize(
    "source",
    [
        MAPPER + "from functools import reduce",
        MAPPER_AND_REDUCER + "steps = [Step(mapper)]",
        MAPPER + "def combine(a, b): return a + b\ndef reducer(k, v): yield k, combine(*v)",
        MAPPER + "def reduce(k, v): yield k, 1\nreducer = reduce",
        MAPPER + "mapping = {}\nSTEP = 5\nreduction = 0.5",
        MAPPER + "reducer = Sum()\ncombiner = reducer",
        "from podfold import Step\ndef map(k, v): yield k, v\nsteps = [Step(map)]",
        "def mapper(k, v):\n if not v: return\n if k: return []\n with open(v):\n  yield k, v\n  return None",
        "def mapper(k: Undefined, v, scale=1): return [(k, v)]",
        "from functools import partial\ndef scaled(n, k, v): yield k, n * v\nmapper = partial(scaled, 2)",
        "def reducer(k, v): yield k, 1",
        "mapper = lambda k, v: (yield k, v)",
    ],
)
def test_valid_job_that_resembles_a_lint_error_is_accepted(load_job, source):
    assert len(load_job(source)) == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def mapper(k, v)\n  pass", 'File "my_job.py", line 1\n    def mapper(k, v)\n'),
        ("raise SystemExit\ndef map(k, v): pass", "Did you mean `mapper`?"),
        ("import mapreduce", "defines none of"),
    ],
)
def test_lint_does_not_execute_the_file(source, message):
    with pytest.raises(RefusedError, match=re.escape(message)):
        lint_job_source(source.encode(), "my_job.py")


@pytest.mark.parametrize(
    ("code", "fields", "message"),
    [
        ({}, {}, "exactly one of"),
        ({"inline": "", "module": "m"}, {}, "exactly one of"),
        ({"streaming": {"mapper": "cat", "reducer": " "}}, {}, "The reducer is an empty command"),
        ({"streaming": {"mapper": "cat"}}, {"input": {"paths": ["a"], "format": "parquet"}}, "raw lines"),
        ({"module": "m"}, {"partitions": 0}, "0 partitions is for Streaming jobs"),
        ({"module": "m"}, {"input": {"paths": ["a"], "splitSize": "64 megs"}}, "is not a size"),
        ({"module": "m"}, {"input": {"paths": ["a"], "encoding": "ansi-ish"}}, "is not an encoding"),
    ],
)
def test_invalid_spec_is_refused(code, fields, message):
    with pytest.raises(RefusedError, match=message):
        validate_spec(build_spec(code, **fields))


@pytest.mark.parametrize(
    ("source", "remedy"),
    [
        (
            MAPPER_AND_REDUCER + "SORT_VALUES = True",
            "line 4: podfold does not read `SORT_VALUES`. Write `sort_values = …`",
        ),
        (MAPPER_AND_REDUCER + "if True:\n SORT_VALUES: bool = True", "`sort_values = …`"),
        (
            MAPPER_AND_REDUCER + "SORT_VALUES = True\nsteps = [Step(mapper, reducer)]",
            "Step(…, sort_values=…)",
        ),
        (MAPPER_AND_REDUCER + "PARTITIONER = 'org.apache.KeyFieldBasedPartitioner'", "`partitioner = …`"),
        (MAPPER_AND_REDUCER + "PARTITIONS, TOTAL_ORDER = 4, True", "`total_order = …`"),
        (MAPPER + "REDUCER = Sum()", "`reducer = …`"),
        (MAPPER_AND_REDUCER + "def mapper_init(): pass", "in its __init__"),
        (MAPPER_AND_REDUCER + "def combiner_init(): pass", "in its __init__"),
        (MAPPER_AND_REDUCER + "def reducer_final(): yield 1, 1", "Make `reducer` a class"),
        (MAPPER_AND_REDUCER + "def mapper_final(): yield 1, 1\nsteps = [Step(mapper)]", "close()"),
        (MAPPER_AND_REDUCER + "from os import getcwd as mapper_final", "close()"),
        (MAPPER_AND_REDUCER + "def combiner_final(): yield 1, 1", "from `combiner` itself"),
        ("def mapper_raw(path, uri): yield path, 1", "--input-format file"),
        (MAPPER_AND_REDUCER + "reducer_cmd = 'uniq'", "--reducer"),
        (MAPPER_AND_REDUCER + "def mapper_pre_filter(): return 'grep a'", "Filter in `mapper`"),
        (MAPPER_AND_REDUCER + "INPUT_PROTOCOL = object", "--input-format"),
        (MAPPER_AND_REDUCER + "def output_protocol(): pass", "--output-format"),
        (MAPPER_AND_REDUCER + "INTERNAL_PROTOCOL = object", "keep their Python types"),
        (MAPPER_AND_REDUCER + "HADOOP_OUTPUT_FORMAT = 'x'", "--output-format"),
        (MAPPER_AND_REDUCER + "JOBCONF = {'mapreduce.job.reduces': 1}", "`partitions`"),
        (MAPPER_AND_REDUCER + "FILES = ['words.txt']", "--file"),
        ("class reducer:\n SORT_VALUES = True\n def __call__(s, k, v): pass", "`sort_values = …`"),
        ("class M:\n def __call__(s, k, v): pass\n def mapper_final(s): pass\nmapper = M()", "close()"),
        ("class MRJob: pass\nclass Count(MRJob):\n def mapper(s, k, v): pass", "top-level functions"),
    ],
)
def test_mrjob_name_is_refused_with_its_equivalent(load_job, source, remedy):
    with pytest.raises(RefusedError, match=re.escape(remedy)):
        load_job(source)


@pytest.mark.parametrize(
    ("source", "remedy"),
    [
        ("from mrjob.job import MRJob", "top-level functions"),
        (MAPPER + "steps = [Step(mapper, mapper_final=print)]", "close()"),
    ],
)
def test_mrjob_load_error_names_the_equivalent(tmp_path, monkeypatch, source, remedy):
    monkeypatch.chdir(tmp_path)
    write_file("in", "a\n")
    assert remedy in run_job_file(source, status=2)


@pytest.mark.parametrize(
    "source",
    [
        MAPPER_AND_REDUCER + "SORT_VALUES = True\nsort_values = SORT_VALUES",
        MAPPER_AND_REDUCER + "SORT_VALUES = False\nSTEPS = 5",
        MAPPER_AND_REDUCER + "INPUTS, PARTITIONS = 'data', 4",
        MAPPER_AND_REDUCER + "PARTITIONS = 2\nsteps = [Step(mapper, reducer, partitions=PARTITIONS)]",
        "FILES = ['a']\ndef mapper_init(): return FILES\ndef mapper(k, v): yield k, mapper_init()",
        "class mapper:\n FILES = ['a']\n def __call__(s, k, v): yield k, s.FILES",
        "def mapper(k, v):\n for word in v:\n  if not word: return []\n  yield word, 1",
        "def mapper(k, v):\n with open(v):\n  for word in v:\n   yield word, 1\n   return ()",
        "def mapper(k, v):\n try:\n  yield k, v\n  return list()\n finally:\n  print()",
        "def mapper(k, v):\n def split(): return [v]\n yield k, split()",
        MAPPER_AND_REDUCER + "def reducer_after_combiner(k, v): pass\ndef combiner_for_reducer(k, v): pass\n"
        "steps = [Step(mapper, reducer_after_combiner, combiner_for_reducer)]",
    ],
)
def test_valid_job_is_accepted(load_job, source):
    assert len(load_job(source)) == 1


@pytest.mark.parametrize("job", [MAPPER, "def reducer(key, values): yield key, 1\n"])
@pytest.mark.parametrize(
    "definition",
    [
        "import re\nmapping = re.compile('a')",
        "mapping = {c: 1 for c in 'ab'}\nmapped = set()\nmappers = ()\nmap_size = 2**10",
        "mapping = {}.get\nreduced = sum([1])\ncombined = 'a' + 'b'\nreduction = 1 / 2",
        "mapping = lambda word: word.lower()",
        "def mapping(word): return word\ndef reduced(a, b): return a + b\ndef combined(a, b): return a + b",
        "def map_country(code): return code\ndef reduce_noise(signal, level): return signal",
        "def producer(items): yield from items\ndef wrapper(a, b): return a\ndef step(x): return x",
        "class Mapping: pass\npartition_size = 10\ninput_dir = 'a'",
        "from collections import namedtuple\nMapping = namedtuple('Mapping', 'a b')",
    ],
)
def test_unused_name_that_resembles_a_role_is_accepted(load_job, job, definition):
    lint_job_source(job + definition, "my_job.py")
    assert len(load_job(job + definition)) == 1


@pytest.mark.parametrize(
    "definition",
    [
        "def reduccer(key, values): yield key, sum(values)",
        "def redcuer(word, counts): return dict(a=1).items()",
        "def reduced(word, counts): yield word, sum(counts)",
        "def reduce_counts(word, counts): return [(word, sum(counts))]",
        "def reducer2(key, values): return dict(a=1).items()",
        "def Reducer(values): pass",
        "reduce_step = Sum()",
        "reduccer = lambda key, values: []",
        "def total(key, values): yield key, 1\nreduce_fn = total",
        "class Reducing:\n def __call__(self, key, values): pass",
    ],
)
def test_misspelled_reducer_is_refused(load_job, definition):
    with pytest.raises(RefusedError, match=re.escape("Did you mean `reducer`?")):
        load_job(MAPPER + definition)
