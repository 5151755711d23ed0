"""What every backend does, seen through the client. A new one needs a fixture in `USERS`, and nothing else."""

import json
import shlex

import pytest
from typer.testing import CliRunner

from cluster import Cluster
from cumulus import InputError
from cumulus.units import GIB
from cumulus_scheduler.backends.registry import BACKENDS, open_backend
from cumulus_scheduler.cli import build_app
from cumulus_scheduler.jobs.lifecycle import CANCELLED_BY_OWNER, HELD_REASON
from cumulus_scheduler.jobs.timeline import read_timeline
from elsewhere import far_home

USERS = {"local": "cluster", "slurm": "login", "pool": "member", "elsewhere": "far_user"}

COUNTS = """
    import os, pathlib, sys, time
    from cumulus import CumulusJob

    with CumulusJob() as job:
        job.state = {"starts": job.checkpoint.get("starts", 0) + 1}
        print("start", job.state["starts"], flush=True)
        while not pathlib.Path(sys.argv[1]).exists():
            time.sleep(0.05)
"""


@pytest.fixture
def far_user(cluster, tmp_path, monkeypatch):
    monkeypatch.setitem(BACKENDS, "elsewhere", "elsewhere:Elsewhere")
    far = Cluster(far_home(cluster.home), tmp_path / "far project")
    cluster.configure(backend="elsewhere")
    yield cluster
    far.close()


def marks(backend):
    return [pytest.mark.system, pytest.mark.xdist_group(backend)] if backend in ("slurm", "pool") else []


@pytest.fixture(params=[pytest.param(name, marks=marks(name)) for name in USERS])
def user(request):
    return request.getfixturevalue(USERS[request.param])


def command(*words):
    result = CliRunner().invoke(build_app(words[0]), list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def statuses(user, job_id):
    return [moment.status for moment in read_timeline(user.client.folder(job_id)) if moment.status]


def test_every_backend_is_here():
    assert BACKENDS.keys() <= USERS.keys()


def test_a_job_runs_and_all_that_it_made_comes_back_until_it_is_cleaned(user, tmp_path):
    source = """
        import os, pathlib, sys
        print(os.environ["WORD"], *sys.argv[1:])
        pathlib.Path("model.txt").write_text("weights")
        pathlib.Path(os.environ["CUMULUS_ARTIFACTS"], "plot.txt").write_text("a curve")
    """
    job_id = user.run(source, args=["a b"], env={"WORD": "hello"}, vram_gb=2, priority=7)

    status = json.loads(command("status", job_id, "--json"))
    assert [moment["status"] for moment in status["timeline"]] == ["pending", "running", "succeeded"]
    assert (status["attempt"], status["exit_code"], status["priority"], len(status["gpus"])) == (1, 0, 7, 1)
    assert status["submitted_at"] <= status["started_at"] <= status["ended_at"]
    assert status["vram_bytes"] >= 2 * GIB
    assert command("logs", job_id) == "hello a b\n"
    command("tail", job_id, "--mirror", tmp_path / "mirror")
    assert (tmp_path / "mirror" / "plot.txt").read_text() == "a curve"
    files = user.client.get_results(job_id).files
    assert {name: path.read_text() for name, path in files.items()} == {
        "model.txt": "weights",
        "artifacts/plot.txt": "a curve",
    }

    assert user.client.clean(0, force=True) == [job_id]
    assert user.client.list_jobs() == []
    assert not files["model.txt"].exists()


def test_a_failure_is_retried_as_often_as_asked_and_gives_its_reason(user):
    job_id = user.run("raise ValueError('no data')", "failed", retries=1)

    job = user.client.get_job(job_id)
    assert (job.attempt, job.exit_code, job.evictions) == (2, 1, 0)
    assert "ValueError: no data" in job.reason


def test_a_held_job_saves_and_waits_and_then_resumes(user):
    gate = user.folder / "gate"
    job_id = user.submit(COUNTS, args=[gate])
    user.wait_for_output(job_id, "start 1")

    user.client.hold(job_id)
    held = user.wait_until(job_id, lambda job: job.status == "pending")
    assert (held.held, held.reason, held.evictions, held.gpus) == (True, HELD_REASON, 1, [])
    user.client.release(job_id)
    assert HELD_REASON not in user.client.get_job(job_id).reason
    gate.touch()

    user.finish(job_id)
    assert "start 2" in user.output(job_id)
    assert statuses(user, job_id) == ["pending", "running", "preempted", "pending", "running", "succeeded"]


def test_holding_leaves_a_job_that_is_not_preemptible_running_and_cancelling_ends_it(user):
    job_id = user.occupy(preemptible=False)

    user.client.hold(job_id)
    assert user.client.get_job(job_id).held
    assert user.client.cancel(job_id) == "cancelled"

    job = user.client.get_job(job_id)
    assert (job.reason, job.held, job.attempt) == (CANCELLED_BY_OWNER, False, 1)
    assert statuses(user, job_id) == ["pending", "running", "cancelled"]
    assert user.client.cancel(job_id) == "cancelled"
    with pytest.raises(InputError, match="has ended"):
        user.client.release(job_id)


def test_an_array_keeps_to_its_cap_and_a_waiting_task_can_be_changed_and_cancelled(user):
    array = user.occupy(wait=False, array=2, max_concurrent=1, vram_gb=2)
    first, second = (job.job_id for job in user.client.list_jobs(array))
    user.wait_for_output(first, "started")

    user.client.set_priority(second, 9)
    waiting = user.client.get_job(second)
    assert (waiting.status, waiting.priority, waiting.array_id) == ("pending", 9, array)
    assert user.client.cancel(second) == "cancelled"
    user.open_gate(array)

    user.finish(array, "cancelled")
    assert [(job.status, job.attempt) for job in user.client.list_jobs(array)] == [("succeeded", 1), ("cancelled", 0)]


def test_what_can_never_run_is_refused_and_a_dry_run_queues_nothing(user):
    with pytest.raises(InputError, match="can never run"):
        user.submit("", vram_gb=1000)
    assert user.client.dry_run(user.script(""), vram_gb=2).placement.startswith("It would")

    assert user.client.list_jobs() == []
    assert any(node.gpus for node in user.client.list_nodes())


@pytest.mark.parametrize(
    ("feature", "options"), [("several nodes", {"num_nodes": 2}), ("services", {"service_port": 0})]
)
def test_it_takes_what_it_says_that_it_supports_and_refuses_the_rest(user, feature, options):
    if feature in open_backend(user.home, user.client.settings).supports:
        assert user.client.dry_run(user.script(""), **options).tasks == 1
    else:
        with pytest.raises(InputError, match=f"(?i){feature} need .*CUMULUS_BACKEND="):
            user.submit("", **options)


def test_a_shell_line_is_evicted_and_resumes_and_can_be_run_again(user):
    gate = user.folder.parent / "gate"
    user.script(COUNTS)
    line = f"python train.py {shlex.quote(str(gate))} | cat; echo $WORD"
    job_id = user.client.submit(command=line, cwd=user.folder, env={"WORD": "done"}).job_id
    user.wait_for_output(job_id, "start 1")
    user.client.hold(job_id)
    user.wait_until(job_id, lambda job: job.status == "pending")
    gate.touch()
    user.client.release(job_id)
    user.finish(job_id)
    user.script("raise SystemExit('edited')")

    again = command("rerun", job_id).strip()

    user.finish(again)
    assert (user.output(job_id).count("done"), "start 2" in user.output(job_id)) == (1, True)
    assert user.output(again) == "start 1\ndone\n"


def test_a_job_starts_after_another_has_succeeded_and_never_after_a_failure(user):
    first = user.occupy(vram_gb=2)
    second = user.submit("raise SystemExit(3)", after=[first], vram_gb=2)
    third = user.submit("", after=[first, second], vram_gb=2, array=2)
    assert user.wait_until(second, lambda job: first in job.reason).attempt == 0
    user.wait_until(user.client.rerun(second).job_id, lambda job: first in job.reason)

    user.dismiss(first)

    user.finish(second, "failed")
    user.finish(third, "cancelled")
    assert user.client.get_job(second).started_at >= user.client.get_job(first).ended_at
    assert {job.reason for job in user.client.list_jobs(third)} == {f"job {second}, which it came after, is failed"}
    with pytest.raises(InputError, match="has ended as failed"):
        user.submit("", after=[second])
