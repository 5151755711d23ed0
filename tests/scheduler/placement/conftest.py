import os
from pathlib import Path

import pytest

from benchmarks.cluster_trace import PUBLISHED_AT


@pytest.fixture
def trace():
    """The folder with Alibaba's trace, which is not ours to ship."""
    if not os.environ.get("CLUSTER_TRACE"):
        pytest.skip(f"set CLUSTER_TRACE to a folder with the trace, which is published at {PUBLISHED_AT}")
    return Path(os.environ["CLUSTER_TRACE"])
