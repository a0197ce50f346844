import os

import pytest

from podfold.common.errors import JobError
from podfold.storage.local import LocalStore, lock_directory
from tests.storage.contract import StoreContract, write_pending_file


class TestLocalStore(StoreContract):
    @pytest.fixture
    def store(self):
        return LocalStore()

    @pytest.fixture
    def directory(self, tmp_path):
        return str(tmp_path)


def test_delete_prunes_only_empty_work_directories(tmp_path):
    urls = [f"{tmp_path}/out/_podfold/a/b/c", f"{tmp_path}/out/_podfold/d", f"{tmp_path}/out/user/e"]
    for url in urls:
        LocalStore().put(url, b"")
    LocalStore().delete(urls)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["user"]


def test_only_final_output_is_synced(tmp_path, monkeypatch):
    synced_descriptors = []
    monkeypatch.setattr(os, "fsync", synced_descriptors.append)
    store = LocalStore()
    store.complete(write_pending_file(store, f"{tmp_path}/_podfold/step/part", b"x"))
    store.put(f"{tmp_path}/_podfold/journal", b"x")
    assert synced_descriptors == []
    store.complete(write_pending_file(store, f"{tmp_path}/part", b"x"))
    assert len(synced_descriptors) == 2  # The file and its directory.


def test_parent_path_that_is_a_file_is_reported(tmp_path):
    (tmp_path / "out").touch()
    with pytest.raises(JobError, match=f"Cannot write {tmp_path}/out/a: A parent path is a file"):
        LocalStore().put(f"{tmp_path}/out/a", b"")


def test_directory_lock_is_exclusive(tmp_path):
    directory = tmp_path / "out"
    with (
        lock_directory(str(directory)),
        pytest.raises(JobError, match="Another job"),
        lock_directory(str(directory)),
    ):
        pytest.fail("The lock was acquired twice")
    with lock_directory(str(directory)):
        assert list(directory.iterdir()) == []
