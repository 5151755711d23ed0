"""The snapshot, requirements and artifacts, as a submitted job meets them."""

import shutil
import zipfile

import pytest

from cumulus import InputError
from waiting import until


def test_a_project_runs_after_its_folder_is_gone_and_without_its_secrets(cluster, monkeypatch):
    cluster.script("from utils.helpers import WIDTH", "data.py")
    cluster.script("WIDTH = 64", "utils/helpers.py")
    for name, text in {"config.yaml": "fast", ".env": "TOKEN=1", "queue.py": "raise SystemExit('shadowed')"}.items():
        cluster.script(text, name)
    source = """
        import os
        import data
        print(data.WIDTH, open("config.yaml").read(), os.path.exists(".env"))
    """
    monkeypatch.chdir(cluster.folder)
    cluster.client.drain()
    assert "secret" in cluster.client.dry_run(cluster.script(source)).left_out[".env"]
    job_id = cluster.submit(source)
    monkeypatch.chdir(cluster.folder.parent)
    shutil.rmtree(cluster.folder)
    cluster.client.undrain()
    cluster.finish(job_id)
    assert cluster.output(job_id) == "64 fast False\n"


def test_a_snapshot_over_the_limit_queues_nothing(cluster):
    cluster.configure(code_size_limit="1Mi")
    (cluster.folder / "weights.bin").write_bytes(bytes(2**21))
    with pytest.raises(InputError, match=r"above the limit.*weights\.bin"):
        cluster.submit("open('weights.bin', 'rb')")
    assert cluster.client.list_jobs() == []


def test_requirements_are_installed_once_and_their_programs_are_on_the_path(cluster, wheel):
    with zipfile.ZipFile(wheel("gadget", "2.0", code="def main(): print('gadget ran')"), "a") as archive:
        archive.writestr("gadget-2.0.dist-info/entry_points.txt", "[console_scripts]\ngadget = gadget:main\n")
    cluster.script("gadget>=2\ncumulus\n", "requirements.txt")
    source = "import cumulus, subprocess; subprocess.run(['gadget'], check=True)"
    first, second = (cluster.run(source, requirements_file="requirements.txt") for _ in range(2))
    assert "Successfully installed gadget-2.0" in cluster.output(first)
    assert cluster.output(second) == "gadget ran\n"


def test_a_failed_install_fails_the_job_with_pips_words(cluster, wheel):
    job_id = cluster.run("print('the script ran')", "failed", requirements=["absent-package"])
    assert "No matching distribution found for absent-package" in cluster.client.get_job(job_id).reason
    assert "the script ran" not in cluster.output(job_id)


def test_artifacts_are_stored_during_the_run_and_restored_after_the_local_ones_are_lost(cluster, tmp_path):
    source = """
        import os, pathlib, time
        progress = pathlib.Path(os.environ["CUMULUS_ARTIFACTS"], "deep", "progress.bin")
        if os.environ["CUMULUS_ATTEMPT"] == "1":
            progress.parent.mkdir()
            progress.write_text("step 7")
            time.sleep(600)
        print("found", progress.read_text())
    """
    job_id = cluster.submit(source, storage=(tmp_path / "store").as_uri())
    until((tmp_path / "store" / job_id / "artifacts/deep/progress.bin").exists, lambda: cluster.describe(job_id))
    cluster.client.hold(job_id)
    cluster.wait_until(job_id, lambda job: job.status == "pending")
    shutil.rmtree(cluster.client.folder(job_id).artifacts)
    cluster.client.release(job_id)
    cluster.finish(job_id)
    assert "found step 7" in cluster.output(job_id)
