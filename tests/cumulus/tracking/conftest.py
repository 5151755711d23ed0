import pytest

from cumulus.storage.run_folder import RunFolder
from cumulus.tracking.destination import Destination
from mlflow_runs import prepare_database


@pytest.fixture
def folder(home):
    prepare_database(home)
    folder = RunFolder(home.runs / "abc123")
    Destination.from_environment({}, name="digits", hide=["hf_secret_token", "1", "0.0001"]).save_once(folder)
    return folder
