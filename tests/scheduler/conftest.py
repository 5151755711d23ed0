import pytest


@pytest.fixture
def real_gpus(cluster, driver, tmp_path):
    """Puts `cluster` on the stand-in driver's GPUs. Returns a function that does so with further settings."""

    def configure(target=cluster, **settings):
        target.configure(simulated_gpus=[], reservations_folder=str(tmp_path / "shares"), **settings)

    configure()
    return configure
