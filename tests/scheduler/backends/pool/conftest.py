import pytest

from cumulus.storage.home import Home


@pytest.fixture
def other(small_pool, tmp_path):
    """A second member."""
    with small_pool.member(Home(tmp_path / "other home"), tmp_path / "other project") as user:
        yield user
