import time
from pathlib import Path

from podfold import task

STOP_WORDS = Path("stop_words.txt").read_text().split()


def mapper(offset, line):
    if line == "malformed":
        raise ValueError("malformed line")
    print("mapping", line)
    time.sleep(0.05)  # Long enough for the profiler to take a sample.
    task.count("lines")
    task.count("weight", 0.5)
    for word in line.split():
        if word not in STOP_WORDS:
            yield word, 1


def reducer(word, counts):
    count = sum(counts)
    match task.params.get("shape"):
        case "rows":
            yield None, {"word": word, "count": count}
        case "tuples":
            yield (word, len(word)), (count, count / 2)
        case _:
            yield word, count
