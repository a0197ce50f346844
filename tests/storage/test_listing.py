import os
from pathlib import Path

import pytest

from podfold.common.errors import RefusedError
from podfold.storage.listing import find_files
from podfold.storage.registry import StoreRegistry
from podfold.storage.urls import contains_url, normalize_url

FILE_PATHS = [
    "a.txt",
    "b.csv",
    "[ab].txt",
    "_x.txt",
    ".y/c.txt",
    "d/e.txt",
    "d/f/g.txt",
    "d/_logs/h.txt",
    "d-old/i",
]


@pytest.fixture(autouse=True)
def root_directory(tmp_path, monkeypatch):
    root_directory = tmp_path / "[2027] data"
    for name in FILE_PATHS:
        (root_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (root_directory / name).write_text("x")
    monkeypatch.chdir(root_directory)
    return root_directory


def find_relative_paths(*paths, **options):
    return [os.path.relpath(file.url) for file in find_files(StoreRegistry(), paths, **options)]


@pytest.mark.parametrize(
    ("paths", "expected_paths"),
    [
        (["."], ["[ab].txt", "a.txt", "b.csv", "d-old/i", "d/e.txt", "d/f/g.txt"]),
        (["d/"], ["d/e.txt", "d/f/g.txt"]),
        (["*.txt"], ["[ab].txt", "a.txt"]),
        (["[ab].txt"], ["[ab].txt"]),
        (["[ab].???"], ["a.txt", "b.csv"]),
        (["[^a].???"], ["b.csv"]),
        (["[!a].???"], ["b.csv"]),
        (["[a^].???"], ["a.txt"]),
        (["{a,b,absent}.*"], ["a.txt", "b.csv"]),
        (["{a.txt,d/{f,e.txt}}"], ["a.txt", "d/e.txt", "d/f/g.txt"]),
        (["d{,-old}/{i,e.txt}"], ["d-old/i", "d/e.txt"]),
        (["d*"], ["d-old/i", "d/e.txt", "d/f/g.txt"]),
        (["*/*.txt"], ["d/e.txt"]),
        (["d/**/*.txt"], ["d/e.txt", "d/f/g.txt"]),
        (["_x.txt", ".y", "*/_l*"], ["_x.txt", ".y/c.txt", "d/_logs/h.txt"]),
        (["d/e.txt", "d", "d/../d/f"], ["d/e.txt", "d/f/g.txt"]),
    ],
)
def test_files_directories_and_globs(paths, expected_paths):
    assert find_relative_paths(*paths) == expected_paths


@pytest.mark.parametrize("path", ["absent", "{x,y}", "*.json", "a.txt/b", "empty"])
def test_a_path_that_matches_nothing_is_refused(root_directory, path):
    (root_directory / "empty").mkdir()
    with pytest.raises(RefusedError, match="matches no file"):
        find_relative_paths("a.txt", path)


def test_symlinks_are_followed_without_cycles_or_duplicates(root_directory):
    (root_directory / "d/up").symlink_to("..")
    (root_directory / "d/f/back").symlink_to("../../d")
    (root_directory / "d/old").symlink_to("../d-old")
    (root_directory / "d-old/again").symlink_to("../d")
    (root_directory / "d/same").symlink_to("e.txt")
    assert find_relative_paths("d", "d-old/i") == ["d/e.txt", "d/f/g.txt", "d/old/i"]


def test_broken_symlink_is_refused_unless_the_glob_excludes_it(root_directory):
    (root_directory / "d/gone").symlink_to("nowhere")
    assert find_relative_paths("d/*.txt") == ["d/e.txt"]
    with pytest.raises(RefusedError, match=r"Cannot follow the link .*/d/gone"):
        find_relative_paths("d")


def test_fifo_is_refused(root_directory):
    os.mkfifo(root_directory / "pipe")
    with pytest.raises(RefusedError, match="is a pipe"):
        find_relative_paths("pipe")


def test_a_name_that_is_not_utf8_is_refused(root_directory):
    (root_directory / "d" / os.fsdecode(b"caf\xe9")).touch()
    with pytest.raises(RefusedError, match=r"caf\\xe9.*Rename"):
        find_relative_paths("d")


def test_output_directory_is_excluded_through_symlinks(root_directory):
    (root_directory / "alias").symlink_to("d/f")
    assert find_relative_paths("d", exclude="alias") == ["d/e.txt"]
    assert contains_url("alias", "d/f/g.txt")
    assert not contains_url("d", "d-old")
    with pytest.raises(RefusedError, match="contains the input"):
        find_relative_paths("a.txt", "alias/g.txt", exclude="d")


@pytest.mark.parametrize(
    ("path", "expected_url"),
    [
        ("S3A://b/k/", "s3://b/k"),
        ("s3://b/", "s3://b"),
        ("file:///a%20b/", "/a b"),
        (Path("/a/../b"), "/b"),
        ("/", "/"),
    ],
)
def test_normalize_url_returns_the_canonical_url(path, expected_url):
    assert normalize_url(path) == expected_url
