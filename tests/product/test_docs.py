import re
import shlex
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from cumulus_scheduler.backends.registry import JobOptions, Settings
from cumulus_scheduler.cli import COMMANDS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md"), *ROOT.glob("data/*.md")]


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_readmes_script_runs_as_its_client_snippet_submits_it(cluster):
    script, submission = snippets("README.md", "python")
    cluster.script(script)

    status, path = subprocess.check_output([sys.executable, "-c", submission], cwd=cluster.folder, text=True).split()

    assert status == "succeeded"
    assert Path(path).stat().st_size > 0


def test_the_readmes_commands_run(cluster):
    lines = [line for block in snippets("README.md", "bash") for line in block.splitlines()]

    outputs = [cluster.command(*shlex.split(line)[1:]).stdout for line in lines if line.startswith("cumulus")]

    assert "GiB" in outputs[0]
    assert "required_bytes" in outputs[1]


def test_the_manuals_job_file_is_accepted(cluster):
    cluster.configure(simulated_gpus=[80])
    cluster.script("")
    cluster.script(*snippets("docs/jobs.md", "yaml"), "job.yaml")

    assert "from its hints" in cluster.json("submit", "job.yaml", "--dry-run")["sizing"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_every_option_setting_and_command_is_in_the_manual():
    words = {word for page in ROOT.glob("docs/*.md") for word in re.findall(r"\w+", page.read_text())}
    names = [item.name for kind in (JobOptions, Settings) for item in fields(kind)]

    assert [
        name for name in [*names, *(name for group in COMMANDS.values() for name in group)] if name not in words
    ] == []
