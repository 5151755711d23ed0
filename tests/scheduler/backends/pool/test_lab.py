"""A head, two workers and two laptops, each with its own user, folder and network. All but the head are behind NAT."""

import re
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from benchmarks.lab import Lab, obstacle
from waiting import until

pytestmark = [pytest.mark.xdist_group("lab"), pytest.mark.system]

FIT = """
    import hashlib, os, pathlib, sys, time
    import lightning, torch
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning_cumulus import CumulusCallback

    class Model(lightning.LightningModule):
        steps = 0

        def __init__(self, folder):
            super().__init__()
            self.save_hyperparameters()
            self.net = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(0.2), torch.nn.Linear(32, 1))

        def training_step(self, batch):
            print("step", self.global_step, flush=True)
            Model.steps += 1
            if Model.steps > 12 and os.environ["CUMULUS_ATTEMPT"] in sys.argv:
                time.sleep(5)  # Those attempts are to be cut short.
            loss = torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    lightning.seed_everything(0)
    model, best = Model(str(pathlib.Path.cwd())), ModelCheckpoint(monitor="loss")
    data = torch.utils.data.TensorDataset(torch.randn(64, 8), torch.randn(64, 1))
    trainer = lightning.Trainer(
        max_epochs=8, callbacks=[CumulusCallback(every_n_steps=3), best], logger=False, enable_progress_bar=False
    )
    trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=8, shuffle=True))
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy().tobytes()
    kept = pathlib.Path(best.best_model_path)
    pathlib.Path("result.txt").write_text(f"{hashlib.sha256(weights).hexdigest()} {kept.name} {kept.exists()}")
"""
WRITES = """
    import os, pathlib, time
    from cumulus import CumulusJob

    attempt, mark = os.environ["CUMULUS_ATTEMPT"], pathlib.Path("/var/tmp/finish")
    with CumulusJob(save_every_seconds=0) as job:
        print("attempt", attempt, "from", job.checkpoint.get("count", 0), flush=True)
        for count in range(job.checkpoint.get("count", 0) + 1, 10**6):
            job.state = {"count": count}
            print("count", count, "of attempt", attempt, flush=True)
            pathlib.Path("by.txt").write_text(attempt)
            if mark.exists():
                break
            time.sleep(0.5)
"""
TYPES = """
    import os, time
    keys, terminal = os.openpty()
    while os.write(keys, b"a\\n") and os.read(terminal, 9):
        time.sleep(0.2)
"""
WORKER = {"owner_idle_seconds": 3, "grace_seconds": 60}


@pytest.fixture(scope="module")
def whole_lab():
    if problem := obstacle():
        pytest.skip(problem)
    with Lab.with_pool(pool_lost_seconds=20, minimum_run_seconds=0) as lab:
        lab.workers = {name: lab.worker(name, **WORKER) for name in ("ada", "bel")}
        lab.laptop = lab.member("kim")
        yield lab


@pytest.fixture
def lab(whole_lab):
    yield whole_lab
    for machine in whole_lab.machines:
        if not machine.is_on:
            machine.boot()
            machine.cumulus("pool", "start")
        (machine.disk / "finish").unlink(missing_ok=True)
    for worker in whole_lab.workers.values():
        worker.cumulus("pool", "resume")
    for job in whole_lab.laptop.json("jobs"):
        if not job["ended_at"]:
            whole_lab.laptop.cumulus("cancel", job["job_id"])


def submit(machine, source, *arguments):
    machine.write(machine.project / "train.py", textwrap.dedent(source))
    return machine.cumulus("submit", "train.py", "--vram-gb", 20, *arguments)


def running(lab, job_id, attempt, text):
    """The worker of that attempt, once its output has the text."""
    laptop = lab.laptop

    def output():
        parts = laptop.cumulus("logs", job_id).split(f"--- attempt {attempt} ---")
        return parts[-1] if attempt == 1 or len(parts) > 1 else ""

    until(lambda: text in output(), lambda: laptop.cumulus("status", job_id) + output(), timeout=240)
    job = laptop.json("status", job_id)
    assert (job["status"], job["attempt"]) == ("running", attempt)
    return lab.workers[job["nodes"][0]]


def let_finish(worker):
    (worker.disk / "finish").touch()


def result(machine, job_id, name):
    machine.cumulus("wait", job_id, "--timeout", 300)
    return Path(machine.cumulus("results", job_id, name)).read_text()


def steps(output):
    return [int(line.split()[1]) for line in output.splitlines() if line.startswith("step ")]


def test_a_fit_that_an_owner_evicts_and_that_then_loses_its_worker_ends_on_the_undisturbed_weights(lab):
    laptop = lab.laptop
    expected = result(laptop, submit(laptop, FIT), "result.txt")
    job_id = submit(laptop, FIT, "--", 1, 2)

    first = running(lab, job_id, 1, "step 9")
    first.cumulus("pool", "pause")
    second = running(lab, job_id, 2, "step")
    reached = steps(laptop.cumulus("logs", job_id).split("--- attempt")[1])[0]
    running(lab, job_id, 2, f"step {reached + 9}")
    second.cut_power()
    assert first is not second
    until(lambda: f"{first.name} is paused by its owner" in laptop.json("status", job_id)["reason"])
    first.cumulus("pool", "resume")

    assert result(laptop, job_id, "result.txt") == expected
    assert expected.endswith("True")
    one, two, three = map(steps, laptop.cumulus("logs", job_id).split("--- attempt"))
    assert two[0] == one[-1] + 1
    assert reached < three[0] <= two[-1] + 1
    messages = [moment["message"] for moment in laptop.json("status", job_id)["timeline"]]
    assert f"Evicted: {first.name} is paused by its owner; it saved a checkpoint" in messages
    assert any(message.startswith(f"lost its worker: {second.name}") for message in messages)


def test_a_worker_that_was_cut_off_and_returns_changes_nothing_of_its_successors(lab):
    job_id = submit(lab.laptop, WRITES)
    first = running(lab, job_id, 1, "count 3")

    first.set_link(False)
    try:
        second = running(lab, job_id, 2, "count")
        assert first.processes("train.py")
    finally:
        first.set_link(True)
    until(lambda: not first.processes("pool.worker.runner"), "the stale attempt to end", timeout=180)
    let_finish(second)

    assert result(lab.laptop, job_id, "by.txt") == "2"
    before, after = lab.laptop.cumulus("logs", job_id).split("--- attempt 2 ---")
    assert "of attempt 1" not in after
    assert int(re.search(r"attempt 2 from (\d+)", after)[1]) >= 2, before + after
    assert lab.laptop.json("status", job_id)["attempt"] == 2


def test_the_queue_and_a_running_job_outlive_the_head_and_a_laptop_that_is_away(lab):
    laptop = lab.laptop
    job_id = submit(laptop, WRITES)
    worker = running(lab, job_id, 1, "count 1")
    follower = submit(laptop, "print('followed')", "--after", job_id)

    lab.head.cut_power()
    stale = laptop.run("cumulus", "jobs")
    assert job_id in stale.stdout
    assert "The pool's head at 10.99.1.2:9618 does not answer" in stale.stderr
    assert "does not answer" in laptop.run("cumulus", "cancel", job_id, expect=2).stderr
    laptop.cut_power()
    lab.head.boot()
    lab.head.cumulus("pool", "start")
    until(lambda: job_id in worker.run("cumulus", "pool", "status", expect=None).stdout)
    let_finish(worker)
    until(lambda: not any(each["running"] + each["waiting"] for each in lab.head.json("pool", "status")["members"]))
    laptop.boot()

    assert result(laptop, job_id, "by.txt") == "1"
    assert laptop.cumulus("logs", follower) == "followed"


def test_typing_on_a_worker_evicts_its_job_and_the_machine_returns_once_it_is_left_alone(lab):
    job_id = submit(lab.laptop, WRITES)
    worker = running(lab, job_id, 1, "count 1")
    worker.configure(**WORKER, simulated_gpus=[24], pool_keyboard=True)

    typist = worker.start("python", "-c", textwrap.dedent(TYPES))
    try:
        assert running(lab, job_id, 2, "count") is not worker
        assert "at the keyboard; it saved a checkpoint" in lab.laptop.cumulus("status", job_id)
    finally:
        for process in worker.processes("openpty"):
            with suppress(psutil.Error):
                process.kill()
        typist.communicate()

    until(lambda: "lending 1 GPU" in worker.cumulus("pool", "status"))
    worker.configure(**WORKER, simulated_gpus=[24])


def test_an_account_with_a_private_key_is_lent_only_if_jobs_are_confined(lab):
    machine = lab.machine("cyd", simulated_gpus=[48])
    key = machine.write(machine.account / ".ssh" / "id_ed25519", "-----BEGIN OPENSSH PRIVATE KEY-----\n")
    invitation = lab.head.cumulus("pool", "invite", "cyd", "--worker")
    assert f"could read {key}" in machine.run("cumulus", "pool", "join", invitation, expect=2).stderr
    machine.cumulus("pool", "join", invitation, "--confine")
    source = f"""
        import os, pathlib, subprocess
        subprocess.run(["umount", "--lazy", "{machine.account}"], stderr=subprocess.DEVNULL)
        places = ["{key}", "{machine.home}/pool/worker/tokens/token"]
        through_others = [f"/proc/{{pid}}/root{key}" for pid in os.listdir("/proc") if pid.isdigit()]
        found = [place for place in places + through_others if os.access(place, os.R_OK)]
        pathlib.Path.home().joinpath("cached").write_text("")
        pathlib.Path("seen.txt").write_text(f"{{os.getuid()}} {{found}}")
    """

    job_id = submit(lab.laptop, source, "--vram-gb", 40)

    assert result(lab.laptop, job_id, "seen.txt") == f"{machine.user} []"
    machine.cumulus("pool", "leave")
    assert not machine.processes()
    assert [node["name"] for node in lab.laptop.json("nodes")] == ["ada", "bel"]
