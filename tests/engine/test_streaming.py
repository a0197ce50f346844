"""Hadoop Streaming steps."""

import collections
import random

import pytest

from podfold import JobError, RefusedError
from podfold.job.streaming import build_streaming_step
from podfold.schema.spec import StreamingCode
from tests.engine.stage_harness import StageHarness

PARTITIONER = "mapreduce.partition.keypartitioner.options"
COMPARATOR = "mapreduce.partition.keycomparator.options"
DOT_SEPARATED_OPTIONS = {
    "stream.map.output.field.separator": ".",
    "stream.num.map.output.key.fields": "3",
    "mapreduce.map.output.key.field.separator": ".",
}
SUM_COMMAND = """awk -F'\t' '{n[$1] += $2} END {for (k in n) print k "\t" n[k]}'"""


def create_harness(directory, mapper="cat", partitions=None, options=None, harness_options=None, **commands):
    step = build_streaming_step(StreamingCode(mapper, options=options or {}, **commands), partitions)
    return StageHarness(
        directory, [step], step.partitions or 0, **{"format": "text", **(harness_options or {})}
    )


@pytest.mark.parametrize("combiner", [None, SUM_COMMAND])
def test_word_count(tmp_path, combiner):
    words = [f"w{number}" for number in random.Random(0).choices(range(500), k=20_000)]
    mapper = """awk '{for (i = 1; i <= NF; i++) print $i "\t1"}'"""
    harness = create_harness(
        tmp_path,
        mapper,
        3,
        harness_options={"memory_bytes": 2_000_000},
        combiner=combiner,
        reducer=SUM_COMMAND,
    )
    lines = b"".join(harness.run(" ".join(words), " ".join(words))).decode().splitlines()
    assert sorted(lines) == sorted(
        f"{word}\t{count}" for word, count in collections.Counter(words * 2).items()
    )


@pytest.mark.parametrize(
    ("options", "text", "expected"),
    [
        ({}, b"b\t1\t2\r\n\xff\x00\na", b"a\t\nb\t1\t2\n\xff\x00\t\n"),
        ({"stream.num.map.output.key.fields": "2"}, "a\tz\t1\na\tb\t2\nc", b"a\tb\t2\na\tz\t1\nc\t\n"),
        ({"stream.map.output.field.separator": "::"}, "b::1::2\na:b", b"a:b\t\nb\t1::2\n"),
        (
            DOT_SEPARATED_OPTIONS | {COMPARATOR: "-k2,2nr"},
            "a.9.x.1\nb.10.x.2\nc.-1.x",
            b"b.10.x\t2\na.9.x\t1\nc.-1.x\t\n",
        ),
        (
            DOT_SEPARATED_OPTIONS | {COMPARATOR: "-k1,1r -k2n"},
            "a.2\nab.10\nab.9",
            b"ab.9\t\nab.10\t\na.2\t\n",
        ),
        ({COMPARATOR: "-k1.2,1.3"}, "azz\nzab\nb", b"b\t\nzab\t\nazz\t\n"),
        ({COMPARATOR: "-nr"}, "2.5\n10\nnone\n-3", b"10\t\n2.5\t\nnone\t\n-3\t\n"),
        ({"mapred.textoutputformat.separator": ","}, "a\t1", b"a,1\n"),
    ],
)
def test_keys_are_split_and_sorted_as_in_hadoop(tmp_path, options, text, expected):
    assert create_harness(tmp_path, options=options).run(text) == [expected]


@pytest.mark.parametrize(
    ("options", "initial_hash", "get_hash_input"),
    [({}, 1, lambda key: key), ({PARTITIONER: "-k1,2"}, 0, lambda key: key.rpartition(".")[0])],
)
def test_partitions_match_hadoop(tmp_path, options, initial_hash, get_hash_input):
    def compute_java_partition(key):
        value = initial_hash
        for byte in get_hash_input(key).encode():
            value = 31 * value + (byte - 256 if byte > 127 else byte)
        return (value & 0x7FFF_FFFF) % 5

    keys = [f"é{a}.a rather long field {b}.{c}" for a in range(4) for b in range(4) for c in range(2)]
    parts = create_harness(tmp_path, partitions=5, options=DOT_SEPARATED_OPTIONS | options).run(
        "\n".join(keys)
    )
    actual = {key: index for index, part in enumerate(parts) for key in part.decode().split("\t\n")[:-1]}
    assert actual == {key: compute_java_partition(key) for key in keys}


def test_large_integer_keys_are_exact_among_fractional_keys(tmp_path):
    large_int = 2**53 + 1
    [part] = create_harness(
        tmp_path, options={COMPARATOR: "-n"}, harness_options={"input_options": {"split_size": 20}}
    ).run(f"{large_int}\n{large_int - 1}\n", f"0.5\n{large_int}\n")
    assert part.decode().split() == ["0.5", str(large_int - 1), str(large_int), str(large_int)]


def test_variables_and_counters(tmp_path):
    mapper = """echo "$(basename $mapreduce_map_input_file) $my_setting"; echo reporter:counter:g,n,2 >&2"""
    harness = create_harness(tmp_path, mapper, options={"my.setting": "$(on)", "mapreduce.job.reduces": "0"})
    assert harness.run("a\n" * 100_000, "b") == [b"0.txt $(on)\n1.txt $(on)\n"]
    assert harness.counters["g.n"] == 4
    assert harness.counters["podfold.input_records"] == 100_001


def test_a_reducer_without_input_writes_nothing(tmp_path):
    assert sorted(create_harness(tmp_path, partitions=2, reducer="wc -l | tr -d ' '").run("a")) == [
        b"",
        b"1\n",
    ]


def test_other_output_formats(tmp_path):
    [part] = create_harness(tmp_path, harness_options={"format": "jsonl"}).run("a\t1")
    assert part.replace(b" ", b"") == b'{"key":"a","value":"1"}\n'


def test_nonzero_exit_status_fails_unless_disabled(tmp_path):
    with pytest.raises(JobError, match=r"exited with status 3 on .*0\.txt\.\nerror text"):
        create_harness(tmp_path, "echo error text >&2; exit 3").run("a")
    ignore_status_options = {"stream.non.zero.exit.is.failure": "false"}
    assert create_harness(tmp_path, "cat; exit 3", options=ignore_status_options).run("a\tb") == [b"a\tb\n"]


def test_oversized_line_is_refused(tmp_path):
    with pytest.raises(JobError, match="a line of over 64 MiB"):
        create_harness(tmp_path, "exec cat /dev/zero").run("a")


@pytest.mark.parametrize(
    "options", [{COMPARATOR: "k2"}, {PARTITIONER: "-k0"}, {"mapreduce.job.reduces": "x"}]
)
def test_invalid_settings_are_refused(options):
    with pytest.raises(RefusedError, match=next(iter(options))):
        build_streaming_step(StreamingCode("cat", options=options), None)
