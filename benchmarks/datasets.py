"""Seeded input for the benchmarks. Each dataset is generated once, under build/bench/data."""

import shutil
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

BENCHMARK_DIRECTORY = Path(__file__).parents[1] / "build" / "bench"
MB = 1_000_000

type Rng = np.random.Generator


def ensure_dataset(name: str, scale: float = 1) -> Path:
    """Return the directory of the dataset `name` at `scale` times its default size. Generate it if absent."""
    directory = BENCHMARK_DIRECTORY / "data" / f"{name}-{scale:g}"
    if not directory.exists():
        staging_directory = directory.with_name(f"{directory.name}.part")
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir(parents=True)
        _GENERATORS[name](staging_directory, np.random.default_rng(0), scale)
        staging_directory.rename(directory)
    return directory


class _ZipfTextGenerator:
    """Generates text from a million Zipf-distributed words. Frequent words are shorter, as in a language."""

    VOCABULARY_SIZE = 1_000_000
    WORDS_PER_LINE = 12

    def __init__(self, rng: Rng) -> None:
        self._rng = rng
        ranks = np.arange(1, self.VOCABULARY_SIZE + 1)
        words: dict[bytes, None] = {}
        letters = rng.integers(ord("a"), ord("z") + 1, (self.VOCABULARY_SIZE, 24), np.uint8)
        for row, length in zip(
            letters, (np.log(ranks) / 2.2 + rng.uniform(1, 5, self.VOCABULARY_SIZE)), strict=True
        ):
            candidates = (row[:size].tobytes() for size in range(int(length), 25))
            words[next(word for word in candidates if word not in words)] = None
        self._words = pa.array(words, pa.string())
        self._cumulative_probabilities = np.cumsum(1 / ranks) / np.sum(1 / ranks)

    def generate_lines(self, size_bytes: float) -> list[str]:
        """Return lines with a total size of approximately `size_bytes`."""
        lines: list[str] = []
        while size_bytes > 0:
            count = int(min(size_bytes / 100, 100_000)) + 1
            words = self._words.take(
                np.searchsorted(self._cumulative_probabilities, self._rng.random(count * self.WORDS_PER_LINE))
            )
            line_batch = pc.binary_join(
                pa.ListArray.from_arrays(np.arange(count + 1) * self.WORDS_PER_LINE, words), " "
            )
            size_bytes -= pc.sum(pc.binary_length(line_batch)).as_py() + count
            lines += line_batch.to_pylist()
        return lines


def _write_lines(path: Path, lines: list[str]) -> None:
    with path.open("a") as file:
        file.write("\n".join(lines) + "\n")


def _generate_words(directory: Path, rng: Rng, scale: float) -> None:
    text_generator = _ZipfTextGenerator(rng)
    for _ in range(10):
        _write_lines(directory / "words.txt", text_generator.generate_lines(20 * MB * scale))


def _generate_documents(directory: Path, rng: Rng, scale: float) -> None:
    lines = _ZipfTextGenerator(rng).generate_lines(98 * MB * scale)
    texts = (" ".join(lines[start : start + 5]) for start in range(0, len(lines), 5))
    _write_lines(directory / "documents.txt", [f"{number}\t{text}" for number, text in enumerate(texts)])


def _generate_small_files(directory: Path, rng: Rng, scale: float) -> None:
    file_count = int(10_000 * scale)
    lines = _ZipfTextGenerator(rng).generate_lines(file_count * 1000)
    for number in range(file_count):
        _write_lines(directory / f"{number:05}.txt", lines[number::file_count])


def _generate_tiny_text(directory: Path, rng: Rng, scale: float) -> None:
    _write_lines(directory / "words.txt", _ZipfTextGenerator(rng).generate_lines(1000))


def _generate_records(directory: Path, rng: Rng, scale: float) -> None:
    with (directory / "records.txt").open("wb") as file:
        for _ in range(10):
            rows = rng.integers(ord("A"), ord("Z") + 1, (int(500_000 * scale), 100), np.uint8)
            rows[:, 10], rows[:, -1] = ord("\t"), ord("\n")
            file.write(rows.tobytes())


def _build_labels(prefix: str, numbers: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")


def _write_jsonl(table: pa.Table, path: Path) -> None:
    path.write_bytes(msgspec.json.Encoder().encode_lines(table.to_pylist()))


def _create_events_generator(
    extension: str, write_table: Callable[[pa.Table, Path], None]
) -> Callable[[Path, Rng, float], None]:
    def generate_events(directory: Path, rng: Rng, scale: float) -> None:
        count = int(200_000 * scale)
        for number in range(8):
            columns = {
                "time": rng.integers(1_700_000_000, 1_800_000_000, count),
                "user": _build_labels("user-", rng.integers(0, 100_000, count)),
                "method": rng.choice(["GET", "GET", "POST", "PUT"], count),
                "path": _build_labels("/catalogue/items/", rng.integers(0, 50_000, count)),
                "status": rng.choice([200, 200, 200, 404, 500], count),
                "bytes": rng.integers(100, 100_000, count),
            }
            write_table(pa.table(columns), directory / f"events-{number}.{extension}")

    return generate_events


def _generate_orders(directory: Path, rng: Rng, scale: float) -> None:
    regions = np.array(["north", "south", "east", "west"])
    products, orders = np.arange(int(100_000 * scale)), np.arange(int(1_000_000 * scale))
    ordered_products = rng.choice(products, len(orders))
    for name, ids, columns in [
        ("products", products, {"name": _build_labels("product ", products), "price": products % 997}),
        ("orders", ordered_products, {"order": orders, "quantity": rng.integers(1, 10, len(orders))}),
    ]:
        table = pa.table({"region": regions[ids % 4], "product": ids // 4, **columns})
        _write_jsonl(table, directory / f"{name}.jsonl")


def _generate_graph(directory: Path, rng: Rng, scale: float) -> None:
    """Write ten links per page. One targets the next page, so that every page has an incoming link."""
    page_count = int(100_000 * scale)
    links = (rng.random((page_count, 10)) ** 2 * page_count).astype(int)
    links[:, 0] = (np.arange(page_count) + 1) % page_count
    _write_lines(
        directory / "links.txt", [" ".join(map(str, [page, *row])) for page, row in enumerate(links)]
    )


def _generate_shop(directory: Path, rng: Rng, scale: float) -> None:
    customers, orders = np.arange(100_000), np.arange(1_000_000)
    pyarrow.csv.write_csv(
        pa.table({"customer": customers, "name": _build_labels("customer ", customers)}),
        directory / "customers.csv",
    )
    order_columns = {
        "customer": rng.choice(customers, len(orders)),
        "amount": rng.random(len(orders)).round(2),
    }
    pyarrow.csv.write_csv(pa.table({"order": orders, **order_columns}), directory / "orders.csv")


def _generate_clicks(directory: Path, rng: Rng, scale: float) -> None:
    times = rng.integers(1_800_000_000, 1_800_020_000, 1_000_000).astype("datetime64[s]")
    users = _build_labels("user-", rng.integers(0, 30_000, len(times)))
    _write_jsonl(pa.table({"user": users, "time": times}), directory / "clicks.jsonl")


def _generate_points(directory: Path, rng: Rng, scale: float) -> None:
    x, y = rng.normal(10 * rng.integers(0, 3, 300_000), size=(2, 300_000))
    pyarrow.csv.write_csv(pa.table({"x": x, "y": y}), directory / "points.csv")


def _generate_edges(directory: Path, rng: Rng, scale: float) -> None:
    _write_lines(
        directory / "edges.txt",
        [f"{source} {target}" for source, target in rng.integers(0, 30_000, (300_000, 2))],
    )


_GENERATORS: dict[str, Callable[[Path, Rng, float], None]] = {
    "words": _generate_words,
    "documents": _generate_documents,
    "small-files": _generate_small_files,
    "tiny": _generate_tiny_text,
    "records": _generate_records,
    "events-jsonl": _create_events_generator("jsonl", _write_jsonl),
    "events-csv": _create_events_generator("csv", pyarrow.csv.write_csv),
    "events-parquet": _create_events_generator("parquet", pyarrow.parquet.write_table),
    "orders": _generate_orders,
    "graph": _generate_graph,
    "shop": _generate_shop,
    "clicks": _generate_clicks,
    "points": _generate_points,
    "edges": _generate_edges,
}
