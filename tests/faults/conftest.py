from contextlib import closing

import pytest

from tests.faults.fault_harness import FaultHarness


@pytest.fixture
def harness(tmp_path):
    with closing(FaultHarness(tmp_path)) as harness:
        yield harness
