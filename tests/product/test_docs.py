"""The manual says what the code does."""

import inspect
import re
import runpy
import shlex
import signal
import sys
from pathlib import Path

import pytest
import yaml
from typer.main import get_group

from cumulus import CumulusTrainerCallback
from cumulus.runs.attempt import PREEMPTED_EXIT_CODE
from cumulus.storage.home import Home
from cumulus.text.documents import toml_document
from cumulus_scheduler.backends.registry import Settings
from cumulus_scheduler.cli import build_app
from lightning_cumulus import CumulusCallback
from manual import ROOT, shell, snippets, start_shell
from mlflow_runs import prepare_database, runs
from waiting import until

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md"), *ROOT.glob("data/*.md")]
REFERENCE = (ROOT / "docs/reference.md").read_text()
each_page = pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))

WRITES_A_MODEL = "import os, sys; print(*sys.argv[1:], os.getenv('SEED')); open('model.pt', 'w').write('weights')"
IN_A_POD = """
import pathlib, time, lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        if self.global_step == 120:
            pathlib.Path("training").touch()
        if self.global_step >= 120 and not pathlib.Path("replaced").exists():
            time.sleep(1)
        self.log("loss", loss := self.layer(batch).square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

lightning.seed_everything(0)
{snippet}
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(300, 2)))
"""


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()

    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_references_tables_are_current():
    with_current_tables = runpy.run_path(str(ROOT / "docs/tables.py"))["with_current_tables"]

    assert with_current_tables(REFERENCE) == REFERENCE, "Run `python docs/tables.py`."


def test_the_reference_has_the_callbacks_options_with_their_defaults():
    section = REFERENCE.partition("## Callback options")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| `(.*?)` \| (Lightning only)?", section, re.MULTILINE)

    def defaults(callback):
        return {name: repr(item.default) for name, item in inspect.signature(callback).parameters.items()}

    assert {name: default for name, default, _ in rows} == defaults(CumulusCallback)
    assert {name: default for name, default, only in rows if not only} == defaults(CumulusTrainerCallback)


def test_every_command_and_flag_that_is_shown_exists():
    root = get_group(build_app())
    text = "\n".join(block for page in PAGES for block in snippets(page, "(?:sh|bash|console)"))
    lines = re.findall(r"(?:^|\$\(|^\$ |&& )cumulus ([^\n)#&|]*)", text, re.MULTILINE)

    assert len(lines) > 50
    for line in lines:
        command, words = root, shlex.split(line.partition(" -- ")[0])
        while words and hasattr(command, "commands") and not words[0].startswith("-"):
            command = command.commands[words.pop(0)]
        flags = {name for option in command.params for name in (*option.opts, *option.secondary_opts)}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= flags, line


def test_every_setting_that_is_shown_is_accepted():
    shown = [toml_document(block, page) for page in PAGES for block in snippets(page, "toml")]

    assert len(shown) > 3
    for values in shown:
        settings = Settings.validated(values, "setting")
        assert all(getattr(settings, name) != getattr(Settings(), name) for name in values), values


def test_a_job_is_submitted_and_its_results_are_fetched_from_the_shell_and_from_python(cluster):
    cluster.script(WRITES_A_MODEL)
    cluster.script(*snippets("docs/jobs.md", "python"), "submit.py")

    assert "--epochs 3" in shell(snippets("docs/jobs.md", "bash")[0], cluster.folder)
    status, path = shell(f"{sys.executable} submit.py", cluster.folder).split()

    assert status == "succeeded"
    assert Path(path).read_text() == (cluster.folder / "results/model.pt").read_text() == "weights"


def test_the_sweep_runs_twice_and_the_chained_job_once(cluster):
    cluster.script(WRITES_A_MODEL)
    cluster.script("print('compared')", "compare.py")

    shell(snippets("docs/jobs.md", "bash")[1], cluster.folder)

    jobs = [job.job_id for job in cluster.client.list_jobs()]
    for job_id in jobs:
        cluster.finish(job_id)
    swept = [f"--lr {rate} {seed}" for rate in (0.01, 0.001) for seed in (1, 2)]
    assert sorted(cluster.output(job_id).strip() for job_id in jobs) == sorted([*swept, *swept, "compared"])


def test_the_job_file_is_accepted(cluster):
    cluster.configure(simulated_gpus=[80])
    cluster.script("")
    cluster.script(*snippets("docs/jobs.md", "yaml"), "job.yaml")

    assert "from its hints" in cluster.json("submit", "job.yaml", "--dry-run")["sizing"]


def test_two_jobs_share_a_gpu_and_one_yields_to_the_third(cluster):
    cluster.script("import time; time.sleep(600)")

    shell(*snippets("docs/sharing.md", "bash"), cluster.folder)

    def states():
        return sorted((job.priority, job.status.value) for job in cluster.client.list_jobs())

    until(lambda: (8, "running") in states(), states)
    assert states() == [(5, "pending"), (5, "running"), (8, "running")]


def test_placement_gives_the_reasons_that_are_shown(capsys):
    exec(*snippets("docs/placement.md", "python"), {})

    reason, decisions = snippets("docs/placement.md", "text")
    assert capsys.readouterr().out == decisions
    assert reason in decisions


def test_a_pod_leaves_with_the_status_that_its_job_ignores_and_the_next_continues_its_run(tmp_path):
    (snippet,), (entry,), (manifest,) = (snippets("docs/kubernetes.md", kind) for kind in ("python", "bash", "yaml"))
    (tmp_path / "train.py").write_text(IN_A_POD.format(snippet=snippet.replace("/checkpoints", f"{tmp_path}/volume")))
    server = Home(tmp_path / "server")
    prepare_database(server)

    def start_pod(name):
        own = {"CUMULUS_HOME": str(tmp_path / name), "MLFLOW_TRACKING_URI": f"sqlite:///{server.mlflow_database}"}
        return start_shell(entry, tmp_path, PATH=f"{Path(sys.executable).parent}:/usr/bin:/bin", **own)

    first = start_pod("first")
    until(lambda: (tmp_path / "training").exists() or first.poll() is not None, "step 120", timeout=180)
    first.send_signal(signal.SIGTERM)
    stopped, _ = first.communicate()
    (tmp_path / "replaced").touch()
    second = start_pod("second")
    resumed, _ = second.communicate()

    ignored = yaml.safe_load(manifest)["spec"]["podFailurePolicy"]["rules"][0]["onExitCodes"]["values"]
    assert [first.returncode] == ignored == [PREEMPTED_EXIT_CODE], stopped
    assert second.returncode == 0, resumed
    (step,) = re.findall(r"Preempted. Saved step (\d+). Run the same command again", stopped)
    assert f"(step {step})" in resumed
    client, (run,) = runs(server)
    assert run.info.status == "FINISHED"
    assert [point.step for point in client.get_metric_history(run.info.run_id, "loss")] == list(range(49, 300, 50))
