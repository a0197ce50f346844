import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from fsspec.implementations.local import LocalFileSystem

from podfold.common.errors import RefusedError, RetryableError
from podfold.storage.listing import find_files
from podfold.storage.registry import StoreRegistry
from tests.formats.read_helpers import read_values
from tests.storage.contract import StoreContract


class TestFsspecStore(StoreContract):
    @pytest.fixture(params=["memory://", "local://"])
    def directory(self, request, tmp_path):
        return f"{request.param}{tmp_path}"

    @pytest.fixture
    def store(self, directory):
        return StoreRegistry().get_store(directory)


@pytest.mark.parametrize("member_pattern", ["logs", "logs/*.csv", "**/*.csv"])
def test_archive_members_are_read(tmp_path, member_pattern):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("logs/a.csv", "n,m\n1,2\n")
        archive.writestr("logs/_hidden.csv", "n,m\n3,4\n")
        archive.writestr("other.txt", "x\n")
    assert read_values(f"zip://{member_pattern}::{tmp_path}/a.zip") == [{"n": "1", "m": "2"}]


def test_http_server_without_range_support_is_read(tmp_path):
    lines = [f"line {n}" for n in range(30_000)]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert read_values(f"http://127.0.0.1:{server.server_port}/a.txt", split_size=150_000) == lines
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("error", "expected_type"), [(PermissionError, RefusedError), (TimeoutError, RetryableError)]
)
def test_a_subdirectory_that_cannot_be_listed_is_an_error(tmp_path, monkeypatch, error, expected_type):
    (tmp_path / "locked").mkdir()
    (tmp_path / "a.txt").write_text("x")
    list_directory = LocalFileSystem.ls

    def list_or_fail(file_system, path, **options):
        if path.endswith("locked"):
            raise error(path)
        return list_directory(file_system, path, **options)

    monkeypatch.setattr(LocalFileSystem, "ls", list_or_fail)
    with pytest.raises(expected_type, match=r"Cannot list .*locked"):
        find_files(StoreRegistry(), [f"local://{tmp_path}"])


def test_an_unknown_scheme_is_refused():
    with pytest.raises(RefusedError, match="Protocol not known: nope"):
        find_files(StoreRegistry(), ["nope://a/b"])
