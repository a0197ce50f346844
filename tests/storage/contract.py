"""The contract tests of `Store`. A subclass provides the fixtures `store` and `directory`."""

import pytest
import xxhash

from podfold.common.errors import JobError
from podfold.storage.read_ahead import open_file


def write_pending_file(store, url, content):
    """Write `content` as a pending file for `url`, and return the PendingFile."""
    writer = store.begin_write(url, f"{url.rpartition('/')[0]}/_podfold/staging")
    writer.write(content)
    return writer.finish()


class StoreContract:
    def test_put_and_get(self, store, directory):
        url = f"{directory}/a b/é+%20.txt"
        assert (store.get(url), store.stat(url)) == (None, None)
        store.put(url, b"one")
        assert store.get(url) == b"one"
        store.put(url, b"")
        assert store.get(url) == b""
        assert store.stat(f"{directory}/a b") is None

    def test_walk_and_delete(self, store, directory):
        urls = [f"{directory}/logs/{name}" for name in ("_a", "b/.c", "d")]
        for url in [*urls, f"{directory}/logs-old/e"]:
            store.put(url, b"x")
        assert set(store.walk(f"{directory}/logs")) == set(map(store.stat, urls))
        store.delete([*urls[:2], f"{directory}/absent"])
        assert [file.url for file in store.walk(f"{directory}/logs")] == urls[2:]
        assert list(store.walk(f"{directory}/absent")) == []

    def test_read_returns_ranges_and_detects_modification(self, store, directory):
        url = f"{directory}/a"
        store.put(url, b"0123456789")
        file = store.stat(url)
        assert [store.read(file, *offsets) for offsets in [(2, 5), (8, 99), (10, 12)]] == [b"234", b"89", b""]
        with open_file(store, file) as stream:
            stream.seek(-3, 2)
            assert stream.read() == b"789"
        for modify_file in (lambda: store.put(url, b"something else"), lambda: store.delete([url])):
            modify_file()
            with pytest.raises(JobError, match=f"{url} was changed or deleted"):
                store.read(file, 0, 4)

    @pytest.mark.parametrize("content", [b"", b"new"])
    def test_pending_file_is_invisible_until_idempotent_completion(self, store, directory, content):
        url = f"{directory}/part"
        store.put(url, b"old")
        file = write_pending_file(store, url, content)
        assert (file.size, file.checksum) == (len(content), f"xxh3:{xxhash.xxh3_64_hexdigest(content)}")
        assert store.can_complete(file)
        assert store.get(url) == b"old"
        assert store.complete(file) == store.complete(file) == store.stat(url)
        store.abort(file)
        assert store.can_complete(file)
        assert store.get(url) == content

    def test_aborted_file_is_distinguished_from_an_older_file_of_equal_size(self, store, directory):
        url = f"{directory}/part"
        store.complete(write_pending_file(store, url, b"old"))
        file = write_pending_file(store, url, b"new")
        store.abort(file)
        store.abort(file)
        assert not store.can_complete(file)
        with pytest.raises(JobError, match="dropped"):
            store.complete(file)
        assert store.get(url) == b"old"

    def test_abort_all_does_not_affect_other_urls(self, store, directory):
        files = [
            write_pending_file(store, f"{directory}/{name}", b"x") for name in ("part", "part", "part-2")
        ]
        store.abort_all([f"{directory}/part", f"{directory}/never"], f"{directory}/_podfold/staging")
        assert list(map(store.can_complete, files)) == [False, False, True]
        store.abort(files[2])

    def test_aborted_writer_leaves_no_files(self, store, directory):
        writer = store.begin_write(f"{directory}/part", f"{directory}/_podfold/staging")
        writer.write(memoryview(b"x"))
        writer.abort()
        assert list(store.walk(directory)) == []
