import json
import subprocess
import sys

import mlflow_runs
from cumulus.tracking import uploads
from cumulus.tracking.shipper import ship

# It fails if the command takes more memory than half of the log.
LIMITED = """
import resource, runpy
resource.setrlimit(resource.RLIMIT_DATA, (2**28, 2**28))
runpy.run_module("cumulus_scheduler", run_name="__main__")
"""


def test_json_has_the_logs_text_whatever_its_bytes(cluster):
    data = b"a" * (2**20 - 1) + 'é"\\\r\n'.encode() + b"\xff"
    job_id = cluster.run("")
    cluster.client.folder(job_id).log().write_bytes(data)

    assert cluster.json("logs", job_id) == {"job_id": job_id, "rank": 0, "output": data.decode(errors="replace")}


def test_no_command_loads_a_whole_log(cluster):
    job_id = cluster.run("import os; os.truncate(1, 2**29); open('model.pt', 'w')")

    def run(*words, **options):
        return subprocess.run([sys.executable, "-c", LIMITED, *words, job_id, "--json"], check=True, **options)

    run("logs", stdout=subprocess.DEVNULL)
    assert list(json.loads(run("results", stdout=subprocess.PIPE).stdout)["files"]) == ["model.pt"]


def test_mlflow_gets_the_end_of_a_long_log(cluster, home, monkeypatch):
    mlflow_runs.prepare_database(home)
    monkeypatch.setattr(uploads, "LARGEST_UNANNOUNCED_FILE_BYTES", 1000)
    ship(home, cluster.client.folder(cluster.run("for number in range(1000): print('line', number)")))

    notice, *lines = (text := mlflow_runs.artifact_text(mlflow_runs.runs(home)[1][0], "logs/rank-0.log")).splitlines()
    assert len(text) <= 1000
    assert "The beginning is left out" in notice
    assert lines == [f"line {number}" for number in range(1000 - len(lines), 1000)] != []
