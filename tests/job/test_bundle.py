import io
import os
import zipfile

import pytest

from podfold.common.errors import RefusedError
from podfold.job.bundle import BundleFile, build_bundle, read_zip
from tests.job.spec_builders import build_spec


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return str(directory)


def create_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def read_bundle_files(spec, remote_files=None, code_directory=None):
    return list(read_zip(BundleFile("b", build_bundle(spec, (remote_files or {}).get, code_directory))))


def list_bundle_names(*arguments, **keywords):
    return [file.name for file in read_bundle_files(*arguments, **keywords)]


def test_directory_bundle_excludes_generated_files_and_job_data(tmp_path):
    included_names = ["data/stop.txt", "job.py", "lib/util.py"]
    excluded_names = [
        ".git/HEAD",
        ".env",
        "__pycache__/job.pyc",
        "env/pyvenv.cfg",
        "env/lib/x.py",
        "in/a.txt",
    ]
    excluded_names += ["data/big.log", "out/part-00000", "old/_SUCCESS", "old/part-00000"]
    directory = write_files(tmp_path, dict.fromkeys(included_names + excluded_names, ""))
    (tmp_path / "lib/loop").symlink_to(tmp_path)
    paths = {
        "input": {"paths": [f"{directory}/in", f"{directory}/data/*.log"]},
        "output": {"path": f"{directory}/out"},
    }
    assert list_bundle_names(build_spec({"url": directory}, **paths)) == included_names


def test_bundle_is_reproducible(tmp_path):
    spec = build_spec({"url": write_files(tmp_path, {"job.py": "a", "b.py": "b"})})
    first_bundle = build_bundle(spec, None, None)
    os.utime(tmp_path / "b.py", (10**9, 10**9))
    assert build_bundle(spec, None, None) == first_bundle


@pytest.mark.parametrize("prefix", ["", "my-job/"])
def test_zip_may_have_a_top_level_directory(prefix):
    archive = create_zip({f"{prefix}job.py": "", f"{prefix}lib/a.py": "", "__MACOSX/._job.py": ""})
    assert list_bundle_names(build_spec({"url": "s3://b/j.zip"}), {"s3://b/j.zip": archive}) == [
        "job.py",
        "lib/a.py",
    ]


def test_bundle_is_a_valid_zip_job():
    remote_files = {"s3://b/count.py": b"x", "s3://b/stop": b"y"}
    bundle = build_bundle(
        build_spec({"url": "s3://b/count.py"}, files=["s3://b/stop"]), remote_files.get, None
    )
    assert build_bundle(build_spec({"url": "s3://b/j.zip"}), {"s3://b/j.zip": bundle}.get, None) == bundle


@pytest.mark.parametrize(
    ("archive", "message"),
    [
        (create_zip({"job.py": "", "../up.py": ""}), "outside the job's working directory"),
        (create_zip({"job.py": "", "/etc/up": ""}), "outside the job's working directory"),
        (create_zip({"main.py": ""}), "j.zip has no job.py"),
        (create_zip({"job.py": "0" * 2000}), "code and side files exceed"),
        (b"not a zip", "cannot be read as a zip"),
    ],
    ids=["parent", "absolute", "no-entry", "too-large", "garbage"],
)
def test_invalid_zip_is_refused(archive, message, monkeypatch):
    monkeypatch.setattr("podfold.job.bundle.MAX_BUNDLE_BYTES", 1000)
    with pytest.raises(RefusedError, match=message):
        read_bundle_files(build_spec({"url": "s3://b/j.zip"}), {"s3://b/j.zip": archive})


def test_side_file_name_is_its_basename_or_fragment(tmp_path):
    directory = write_files(tmp_path, {"a.txt": "", "b#1.txt": "", "tables/t.csv": ""})
    files = [f"{directory}/a.txt", f"{directory}/b#1.txt", f"{directory}/tables", "s3://b/x#sub/y"]
    names = list_bundle_names(build_spec({"module": "m"}, files=files), {"s3://b/x": b""})
    assert names == ["a.txt", "b#1.txt", "sub/y", "tables/t.csv"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["s3://a/x", "s3://b/x"], "Two of the job's files are named x"),
        (["s3://a/x#../x"], "outside the job's working directory"),
        (["/no/such/file"], "Cannot read /no/such/file: No such file"),
    ],
)
def test_invalid_side_file_is_refused(files, message):
    with pytest.raises(RefusedError, match=message):
        read_bundle_files(build_spec({"module": "m"}, files=files), {"s3://a/x": b"a", "s3://b/x": b"b"})


def test_executable_bit_is_preserved_or_inferred(tmp_path):
    directory = write_files(tmp_path, {"marked": "", "shebang": "#!/bin/sh", "named": "cat", "data": ""})
    (tmp_path / "marked").chmod(0o700)
    files = [f"{directory}/{name}" for name in ("marked", "shebang", "named", "data")]
    spec = build_spec({"streaming": {"mapper": "./named|sort"}}, files=files)
    assert [file.name for file in read_bundle_files(spec) if file.executable] == [
        "marked",
        "named",
        "shebang",
    ]


def test_config_map_is_read_from_its_volume_layout(tmp_path):
    write_files(tmp_path, {"..2027/count.py": "", "..2027/stop.txt": ""})
    (tmp_path / "..data").symlink_to("..2027")
    for key in ("count.py", "stop.txt"):
        (tmp_path / key).symlink_to(f"..data/{key}")
    spec = build_spec({"configMap": {"name": "code", "key": "count.py"}})
    assert list_bundle_names(spec, code_directory=str(tmp_path)) == [".podfold/count.py", "stop.txt"]
    with pytest.raises(RefusedError, match=r"has no key job\.py.*count\.py, stop\.txt"):
        read_bundle_files(build_spec({"configMap": {"name": "code"}}), code_directory=str(tmp_path))
