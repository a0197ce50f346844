"""`python -m tests.simulation` runs 100,000 seeds on all cores. `--seed N` replays one with a trace."""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.scenario import find_failure, run_seed

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, help="the seed to replay")
    parser.add_argument("--seeds", type=int, default=100_000, help="the number of seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed to run")
    parser.add_argument("--processes", type=int, help="the number of processes (default: one per core)")
    options = parser.parse_args()
    if options.seed is not None:
        run_seed(options.seed, trace=True)
        sys.exit()
    failure_count = 0
    with ProcessPoolExecutor(options.processes) as pool:
        seeds = range(options.first, options.first + options.seeds)
        for failure in filter(None, pool.map(find_failure, seeds, chunksize=100)):
            failure_count += 1
            print(failure, flush=True)
    print(f"{failure_count} of {options.seeds} seeds failed.")
    sys.exit(failure_count > 0)
