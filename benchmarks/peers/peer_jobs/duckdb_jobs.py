"""Word count in DuckDB: `duckdb_jobs.py count_words INPUT OUTPUT`."""

import sys
from pathlib import Path

import duckdb

_, job, input_directory, output_directory = sys.argv
Path(output_directory).mkdir()
lines = duckdb.read_csv(
    f"{input_directory}/*", columns={"line": "VARCHAR"}, header=False, sep="\t", auto_detect=False
)
counts = lines.select("unnest(string_split(line, ' ')) AS word").aggregate("word, count(*)")
counts.write_csv(f"{output_directory}/part-0", sep="\t", header=False)
