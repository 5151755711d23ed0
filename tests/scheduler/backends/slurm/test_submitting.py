"""What jobs ask of a real Slurm, and what they find when they run."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
import tarfile

import pytest

from cumulus import CumulusError, InputError
from cumulus.units import GIB
from waiting import until

pytestmark = pytest.mark.xdist_group("slurm")

SHOW = "import json, os, sys; print(json.dumps({**os.environ, 'prefix': sys.prefix}))"
AWKWARD = 'it\'s "$(touch x)" `y` #1 a\\b | %j é'


def directives(login, **options):
    script = login.client.dry_run(login.script("pass"), **options).placement
    return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)$", script, re.MULTILINE))


def test_two_jobs_share_a_gpu_and_each_is_capped_to_its_shards(login, site):
    source = f"{SHOW}; import pathlib, time\nwhile not pathlib.Path(sys.argv[1]).exists(): time.sleep(0.05)"
    gate = login.folder / "gate"
    job_ids = [login.submit(source, args=[str(gate)], vram_gb=size) for size in (9.5, 12)]
    for job_id in job_ids:
        login.wait_for_output(job_id, "prefix")
    seen = [json.loads(login.output(job_id)) for job_id in job_ids]
    assert len({(each["SLURMD_NODENAME"], each["CUDA_VISIBLE_DEVICES"]) for each in seen}) == 1
    assert [int(each["CUMULUS_VRAM_LIMIT_BYTES"]) / GIB for each in seen] == [10, 12]
    (shared,) = [gpu for node in login.client.list_nodes() for gpu in node.gpus if gpu.job_ids]
    assert (sorted(shared.job_ids), shared.reserved_bytes, shared.foreign_bytes) == (sorted(job_ids), 22 * GIB, 0)
    gate.touch()
    for job_id in job_ids:
        login.finish(job_id)


def test_the_smallest_class_that_fits_and_is_free_is_asked_for(login, site):
    assert directives(login, vram_gb=5)["gres"] == "shard:a30:5"
    assert directives(login, vram_gb=5, gpu_count=2)["gres"] == "gpu:a30:2"
    assert directives(login)["gres"] == "shard:a30:24"
    assert "gres" not in directives(login, gpu_count=0)
    large = directives(login, vram_gb=30)
    assert (large["gres"], large["constraint"]) == ("gpu:a100:1", "a100_80gb")

    hints = {"model_architecture": {"base_model": "gpt2"}, "training_config": {"batch_size": 2, "sequence_length": 256}}
    required = login.client.dry_run(login.script("pass"), **hints).estimate["required_bytes"]
    assert directives(login, **hints)["gres"] == f"shard:a30:{-(-required // GIB)}"

    site.block("--nodelist=n1", "--gres=gpu:2")
    for _ in range(2):
        site.block("--nodelist=n2", "--gres=shard:20")
    assert directives(login, vram_gb=4)["gres"] == "shard:a30:4"
    assert directives(login, vram_gb=5)["gres"] == "gpu:a100:1"
    site.block("--gres=gpu:a100:1")
    waiting = login.occupy(wait=False, vram_gb=5)
    assert "5 of 24 shards" in login.wait_until(waiting, lambda job: "Resources" in job.reason).reason


def test_every_option_reaches_slurm_from_flags_and_the_job_file_and_no_secret_does(login, site, monkeypatch):
    login.script(SHOW)
    options = {
        "script": "train.py",
        "name": AWKWARD,
        "comment": AWKWARD,
        "account": "physics",
        "partition": "low",
        "time_limit": "90m",
        "cpus_per_task": 3,
        "memory_request": "2Gi",
        "constraint": "ib",
        "include_nodes": "n[1-3]",
        "port_range": [23456, 23456],
        "env": {"TOKEN": "hunter2-secret", "ORIGIN": "env"},
        "setup": ["export ORIGIN=setup LOADED=yes"],
        "sbatch_options": {"nice": 10, "contiguous": True},
    }
    (login.folder / "job.yaml").write_text(json.dumps(options, ensure_ascii=False))
    flags = ["job.yaml", "--partition=high", "--gpu-count=2", "--exclude-nodes=n1", "--srun-options=job-name=ranks"]
    monkeypatch.setenv("SBATCH_TIMELIMIT", "7")
    monkeypatch.setenv("SQUEUE_PARTITION", "low")
    job_id = login.command("submit", *flags).stdout.strip()
    login.finish(job_id)
    monkeypatch.delenv("SQUEUE_PARTITION")

    slurm_id = login.slurm_id(job_id)
    shown = site.run("scontrol", "-dd", "show", "job", slurm_id)
    expected = ["Partition=high", "Account=physics", "TimeLimit=01:30:00", "Nice=10", "CPUs/Task=6"]
    expected += ["MinMemoryNode=2G", "Features=ib", "ExcNodeList=n1", "Contiguous=1", f"Comment={AWKWARD}"]
    assert [item for item in expected if item not in shown] == []
    assert site.show(slurm_id, "Name") == AWKWARD
    for rank in range(2):
        seen = json.loads(login.command("logs", job_id, "--rank", rank).stdout)
        names = ("RANK", "MASTER_PORT", "SLURMD_NODENAME", "TOKEN", "ORIGIN", "LOADED")
        assert [seen[name] for name in names] == [str(rank), "23456", "n2", "hunter2-secret", "env", "yes"]
        assert "SLURM_NTASKS" not in seen
    kept = [*(site.folder / "state").rglob("*"), *login.client.folder(job_id).path.glob("slurm/*")]
    assert not [path for path in kept if path.is_file() and b"hunter2" in path.read_bytes()]

    # The script that --dry-run prints says the same to Slurm on its own.
    script = "#!/bin/bash" + login.command("submit", "--dry-run", *flags).stdout.partition("#!/bin/bash")[2]
    alone = site.run("sbatch", "--parsable", "--hold", input=script)
    assert (site.show(alone, "Name"), site.show(alone, "Comment")) == (AWKWARD, AWKWARD)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"vram_gb": 100}, "the largest GPU has 80.0 GiB"),
        ({"gpu_count": 3}, "no node has more than 2 such GPUs"),
        ({"num_nodes": 3}, "No one kind of GPU"),
        ({"memory_request": "1Ti"}, "of RAM"),
        ({"time_limit": "3d"}, "above the 2d 0h that partition low allows"),
        ({"partition": "hgih"}, "Did you mean 'high'"),
        ({"exclude_nodes": ["n[3-4]"]}, "'n4' is not one of the cluster's nodes"),
        ({"constraint": "ib&a100_80gb"}, "is met by no node"),
        ({"array": 1002}, "MaxArraySize of 1001"),
        ({"sbatch_options": {"reservation": "none"}}, "Slurm says: .*Requested reservation is invalid"),
        ({"sbatch_options": {"colour": "red"}}, "Slurm says: .*unrecognized option"),
    ],
)
def test_what_can_never_run_is_refused_and_leaves_nothing(login, site, options, words):
    for action in (login.client.dry_run, login.client.submit):
        with pytest.raises(CumulusError, match=words):
            action(login.script("pass"), **options)
    assert (site.queue(), list(login.home.jobs.glob("*"))) == ([], [])


def test_a_job_that_cannot_start_fails_with_the_cause(login):
    causes = {
        login.submit("pass", gpu_count=0, setup=["module load absent"]): "`module load absent` failed.*not found",
        login.submit("pass", gpu_count=0, setup=["echo leaving; exit 3"]): "ended as FAILED before it started. leaving",
        login.submit("pass", gpu_count=0, srun_options={"colour": "red"}): "could not start: .*srun: unrecognized",
        login.submit("raise KeyError('k')", gpu_count=0): "exited with status 1: KeyError",
    }
    for job_id, cause in causes.items():
        login.finish(job_id, "failed")
        assert re.search(cause, login.client.get_job(job_id).reason)


def test_jobs_live_on_scratch_and_requirements_are_installed_on_the_login_node(login, tmp_path, wheel):
    scratch, gadget = tmp_path / "scratch 100%", wheel("gadget")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    login.configure(slurm_scratch=str(scratch), slurm_setup=f"rm -f {gadget}")

    installed = login.submit("import gadget; print(gadget.version)", gpu_count=0, requirements=[str(gadget)], array=2)
    activated = login.submit(SHOW, gpu_count=0, setup=[f"source {tmp_path}/other/bin/activate"])
    login.unattended(f"{installed}_1", lambda entry: entry.ended_at)
    login.unattended(activated, lambda entry: entry.ended_at)
    # Compute nodes wrote nothing in the home.
    assert {path.name for path in login.home.root.iterdir() if not path.is_symlink()} == {"config.toml"}
    login.finish(installed)
    assert (scratch / "jobs" / f"{installed}_1" / "logs/rank-0.log").read_text() == "1.0\n"
    assert (scratch / "jobs" / f"{installed}_1" / "slurm/slurm.log").exists()
    assert json.loads(login.output(activated))["prefix"] == str(tmp_path / "other")

    login.configure(slurm_scratch=str(tmp_path / "elsewhere"))
    with pytest.raises(InputError, match="is not where the earlier jobs are"):
        login.submit("pass")


def test_an_image_is_fetched_on_the_login_node_and_runs_on_two_nodes(login, tmp_path, wheel):
    if shutil.which("apptainer") is None:
        pytest.skip("needs apptainer")
    # Docker's archive of an image that is all but empty. Its programs are the host's, mounted.
    parts = tmp_path / "parts"
    (parts / "root/etc").mkdir(parents=True)
    (parts / "root/this-is-the-image").touch()
    for name in ("bin", "lib", "lib64"):
        (parts / "root" / name).symlink_to(f"usr/{name}")
    with tarfile.open(parts / "layer.tar", "w") as layer:
        layer.add(parts / "root", ".")
    layers = {
        "type": "layers",
        "diff_ids": [f"sha256:{hashlib.sha256((parts / 'layer.tar').read_bytes()).hexdigest()}"],
    }
    variables = {"Env": [f"PATH={sys.base_prefix}/bin:/usr/bin"]}
    (parts / "config.json").write_text(json.dumps({"os": "linux", "rootfs": layers, "config": variables}))
    (parts / "manifest.json").write_text(json.dumps([{"Config": "config.json", "Layers": ["layer.tar"]}]))
    with tarfile.open(archive := tmp_path / "image.tar", "w") as whole:
        for name in ("layer.tar", "config.json", "manifest.json"):
            whole.add(parts / name, name)

    login.configure(container_runtime="apptainer", container_options=["--no-privs"], slurm_setup=f"rm -f {archive}")
    source = "import os, gadget; print('rank', os.environ['RANK'], os.path.exists('/this-is-the-image'))"
    mounts = ["/usr:ro", f"{sys.base_prefix}:ro"]
    software = {"worker_image": f"docker-archive://{archive}", "requirements": [str(wheel("gadget"))]}
    job_id = login.run(source, gpu_count=0, num_nodes=2, mounts=mounts, **software)
    for rank in range(2):
        output = login.client.folder(job_id).log(rank).read_text()
        assert (f"rank {rank} True" in output, "Installing" in output) == (True, False)


def test_priorities_map_to_slurms_terms_and_can_be_changed(login, site):
    login.configure('[slurm_priorities]\n1 = { nice = 500 }\n4 = { nice = 0 }\n8 = { partition = "high" }\n')
    assert "partition" not in directives(login, priority=7)
    assert directives(login, priority=9, partition="low")["partition"] == "low"
    site.block("--partition=high", "--gres=gpu:a100:1")
    job_id = login.occupy(wait=False, vram_gb=30, priority=2)
    assert site.queue("%P %y", "PD") == ["low 500"]
    login.client.set_priority(job_id, 9)
    assert site.queue("%P %y", "PD") == ["high 0"]
    assert login.client.get_job(job_id).priority == 9


def test_a_picked_node_is_given_up_once_the_job_has_to_wait_for_it(login, site):
    login.configure(slurm_pick_node=True)
    site.block("--nodelist=n2", "--gres=shard:16")
    assert directives(login, vram_gb=8)["nodelist"] == "n2"  # The gap that it fills exactly.
    job_id = login.occupy(wait=False, vram_gb=8, sbatch_options={"begin": "now+600"})
    slurm_id = login.slurm_id(job_id)
    assert site.show(slurm_id, "ReqNodes") == "n2"
    until(lambda: login.client.get_job(job_id) and site.show(slurm_id, "ReqNodes") == "")


def test_many_looks_cost_slurm_one_question(login, site):
    login.configure(slurm_poll_seconds=3600)
    job_ids = [login.occupy(wait=False, sbatch_options={"begin": "now+600"}, array=20) for _ in range(2)]
    before = len(site.calls())
    for job_id in job_ids * 5:
        assert login.client.get_status(job_id) == "pending"
    assert len(login.json("jobs")) == 40
    assert site.calls()[before:] == ["squeue --all"]
