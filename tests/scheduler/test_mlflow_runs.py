import socket

from mlflow_runs import artifact_text, prepare_database, runs
from waiting import until

SCRIPT = """
    import os, time
    from cumulus import CumulusJob

    with CumulusJob() as job:
        print("token", os.environ["HF_TOKEN"])
        job.state = {"epoch": 0}
        print("ready")
        time.sleep(0 if job.is_resumed else 600)
        job.artifacts.upload_metrics({"accuracy": 0.5}, "metrics/final")
    raise ValueError("bad token " + os.environ["HF_TOKEN"])
"""


def test_an_evicted_job_is_one_run_that_arrives_by_itself_without_its_secrets(cluster, monkeypatch):
    prepare_database(cluster.home)
    monkeypatch.delenv("CUMULUS_AUTO_SYNC")
    hints = {"model_architecture": {"base_model": "gpt2"}, "training_config": {"batch_size": 2}}
    job_id = cluster.submit(SCRIPT, name="tuner", env={"HF_TOKEN": "hf_very_secret"}, **hints)
    cluster.wait_for_output(job_id, "ready")
    cluster.client.hold(job_id)
    cluster.client.release(job_id)
    cluster.finish(job_id, "failed")

    (run,) = until(lambda: [run for run in runs(cluster.home)[1] if run.info.status == "FAILED"], timeout=200)

    assert len(runs(cluster.home)[1]) == 1
    assert (run.info.run_name, run.data.tags["cumulus.attempts"]) == ("tuner", "2")
    assert (run.data.params["job.training_config.batch_size"], run.data.params["job.env_names"]) == ("2", "HF_TOKEN")
    assert run.data.metrics["vram/predicted_device_gib"] > 1
    assert not any("measured" in name for name in run.data.metrics)
    assert artifact_text(run, "logs/rank-0.log").count("token [hidden]") == 3
    assert "0.5" in artifact_text(run, "metrics/final.json")
    files = [path for path in cluster.home.root.rglob("*") if path.is_file()]
    holders = {path.relative_to(cluster.home.root) for path in files if b"hf_very_secret" in path.read_bytes()}
    private = ("environment.json", "destination.json", "logs/rank-0.log")
    assert set(map(str, holders)) == {f"jobs/{job_id}/{name}" for name in private}


def test_clean_ships_a_job_before_it_deletes_it_and_keeps_an_array_that_it_cannot_ship(cluster, caplog):
    prepare_database(cluster.home)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        dead = {"MLFLOW_TRACKING_URI": f"http://ada:hunter2@127.0.0.1:{closed.getsockname()[1]}"}
        unshipped, stuck = cluster.run("print('last words')"), cluster.run("", env=dead, array=2)

        assert cluster.client.clean(0) == [unshipped]

    (run,) = runs(cluster.home)[1]
    assert (run.info.status, artifact_text(run, "logs/rank-0.log")) == ("FINISHED", "last words\n")
    assert f"Keeping job {stuck}_0 and 1 more" in caplog.text
    assert "hunter2" not in caplog.text
    assert cluster.client.clean(0, force=True) == [f"{stuck}_0", f"{stuck}_1"]
