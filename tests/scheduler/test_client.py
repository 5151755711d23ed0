import inspect
import json
import shutil
import stat
import subprocess
import sys

import numpy as np
import pytest

from cumulus import CumulusClient, InputError
from cumulus.units import GIB

BERT = {"architecture_type": "transformer", "num_layers": 12, "hidden_dim": 768, "num_heads": 12}


def test_a_script_runs_with_no_daemon_started_by_hand_and_its_results_come_back(cluster):
    assert cluster.daemon.pid() is None
    job_id = cluster.run("""
        import os, pathlib
        print("hello from", os.environ["CUMULUS_JOB_ID"], os.environ["INSIDE_CUMULUS_JOB"], os.environ["CUMULUS_GPUS"])
        pathlib.Path("model.pt").write_text("weights")
        pathlib.Path(os.environ["CUMULUS_ARTIFACTS"], "plot.png").write_text("curve")
    """)

    results = cluster.client.get_results(job_id)
    assert f"hello from {job_id} 1 sim-0" in str(results)
    assert sorted(results) == ["artifacts/plot.png", "model.pt"]
    assert cluster.client.get_results(job_id, file="model.pt").read_text() == "weights"
    assert cluster.client.get_results(job_id, file="plot.png").read_text() == "curve"
    assert json.dumps(cluster.client.get_status(job_id)) == '"succeeded"'
    assert stat.S_IMODE(cluster.home.root.stat().st_mode) == 0o700


def test_the_code_is_that_of_the_moment_of_submission(cluster):
    blocker = cluster.occupy()
    cluster.script("WORD = 'early'", "words.py")
    job_id = cluster.submit("import words; print(words.WORD)")
    cluster.script("WORD = 'late'", "words.py")

    cluster.dismiss(blocker)
    cluster.finish(job_id)
    assert cluster.output(job_id) == "early\n"


def test_names_arguments_and_variables_arrive_as_text(cluster):
    nasty = ["$(touch pwned)", "a b; c", "`x` 'y' \"z\"", "", "--", "é\nü", "*"]
    source = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ['NOTE']]))"
    script = cluster.script(source, "-my $(job).py")
    job_id = cluster.client.submit(script, args=nasty, env={"NOTE": nasty[2]}, name="'; DROP TABLE jobs; --").job_id

    cluster.finish(job_id)
    assert json.loads(cluster.output(job_id)) == [nasty, nasty[2]]
    assert cluster.client.get_job(job_id).name == "'; DROP TABLE jobs; --"
    assert list(cluster.client.get_results(job_id)) == []


def test_results_cannot_reach_outside_the_jobs_folder(cluster):
    secret = cluster.script("not yours", "secret.txt")
    job_id = cluster.run("import os; os.symlink(os.environ['TARGET'], 'link')", env={"TARGET": str(secret)})

    assert list(cluster.client.get_results(job_id)) == []
    for name in ("../environment.json", str(secret), "link", "artifacts/../../job.json", "a\0b"):
        with pytest.raises(InputError, match="not inside the job's folder"):
            cluster.client.get_results(job_id, file=name)
    with pytest.raises(InputError, match="does not exist"):
        cluster.client.get_results("../jobs")


def test_a_failure_is_explained_by_its_exception_and_retried_as_often_as_asked(cluster):
    job_id = cluster.run("raise ValueError('no such column')", expect="failed", retries=2)

    job = cluster.client.get_job(job_id)
    assert (job.attempt, job.exit_code, job.reason) == (3, 1, "exited with status 1: ValueError: no such column")


def test_exit_status_75_alone_is_a_failure(cluster):
    job_id = cluster.run("raise SystemExit(75)", expect="failed")

    assert cluster.client.get_job(job_id).attempt == 1


def test_waiting_gives_up_and_leaves_the_job_running(cluster):
    job_id = cluster.occupy()

    with pytest.raises(TimeoutError, match="still running"):
        cluster.client.wait_for_completion(job_id, timeout=0.1)
    cluster.dismiss(job_id)


def test_hints_size_a_job_and_vram_gb_overrides_them(cluster):
    script, hints = cluster.script(""), {"model_architecture": BERT, "training_config": {"batch_size": 8}}

    predicted = cluster.client.submit(script, **hints)
    overridden = cluster.client.submit(script, vram_gb=1.5, **hints)
    unknown = cluster.client.submit(script)

    cluster.finish(unknown.job_id)
    shares = [cluster.client.get_job(job.job_id).vram_bytes for job in (predicted, overridden, unknown)]
    assert shares == [predicted.estimate["required_bytes"], 1.5 * GIB, 24 * GIB]
    assert 1.5 * GIB < shares[0] < 24 * GIB


def test_a_dry_run_tells_files_size_and_placement_and_queues_nothing(cluster):
    victim = cluster.occupy(priority=2)
    cluster.script("", "words.py")
    plan = cluster.client.dry_run(cluster.script("import words"), vram_gb=4)

    assert (plan.files, plan.sizing) == (["train.py", "words.py"], "4.0 GiB, as vram_gb says")
    assert plan.placement == f"It would evict {victim}, and then start."
    assert [path.name for path in cluster.home.jobs.iterdir()] == [victim]


def test_each_gpu_gets_a_rank_with_torchruns_variables_unless_told_not_to(cluster):
    cluster.configure(simulated_gpus=[24, 24])
    source = "import os; print(*map(os.environ.get, ['RANK', 'LOCAL_RANK', 'WORLD_SIZE', 'MASTER_ADDR']))"

    ranked = cluster.client.folder(cluster.run(source, gpu_count=2))
    alone = cluster.client.folder(cluster.run(source, gpu_count=2, launch_ranks=False))

    assert [ranked.log(rank).read_text() for rank in (0, 1)] == ["0 0 2 127.0.0.1\n", "1 1 2 127.0.0.1\n"]
    assert [log.read_text() for log in alone.logs.iterdir()] == ["None None None None\n"]


def test_one_ranks_failure_ends_the_others_and_is_the_reason(cluster):
    cluster.configure(simulated_gpus=[24, 24])
    source = "import os, time; time.sleep(600) if os.environ['RANK'] == '0' else {}['shard']"

    job_id = cluster.run(source, expect="failed", gpu_count=2)

    assert "KeyError: 'shard'" in cluster.client.get_job(job_id).reason


def test_a_sweep_runs_each_combination_once_and_keeps_to_its_cap(cluster):
    source = """
        import fcntl, os, sys, time
        with open(os.environ["ONLY_ONE"], "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.2)
        print(os.environ["CUMULUS_TASK_INDEX"], os.environ["SEED"], *sys.argv[1:])
    """
    sweep, env = {"--lr": [0.1, 0.2], "SEED": [1, 2]}, {"ONLY_ONE": str(cluster.folder / "lock")}

    array = cluster.run(source, sweep=sweep, env=env, max_concurrent=1, vram_gb=1)

    outputs = [cluster.output(task.job_id).strip() for task in cluster.client.list_jobs(array)]
    assert outputs == ["0 1 --lr 0.1", "1 2 --lr 0.1", "2 1 --lr 0.2", "3 2 --lr 0.2"]


def test_an_array_has_failed_if_one_task_has(cluster):
    array = cluster.run("import os; exit(os.environ['CUMULUS_TASK_INDEX'] == '1')", "failed", array=3, vram_gb=1)

    assert [task.status for task in cluster.client.list_jobs(array)] == ["succeeded", "failed", "succeeded"]
    with pytest.raises(InputError, match=f"is an array. Name one task, from {array}_0 to {array}_2"):
        cluster.client.get_results(array)


def test_clean_deletes_what_ended_long_enough_ago_and_what_a_killed_submit_left(cluster):
    ended, running = cluster.run(""), cluster.occupy()
    stray, under_way = cluster.home.jobs / "0badc0de", cluster.home.jobs / "0000aaaa"
    stray.mkdir()
    under_way.mkdir()
    subprocess.run(["touch", "-d", "2 days ago", stray], check=True)

    assert cluster.client.clean("3d") == []
    assert cluster.client.clean(0, dry_run=True) == cluster.client.clean(0, force=True) == [ended, stray.name]
    assert {path.name for path in cluster.home.jobs.iterdir()} == {running, under_way.name}
    assert [job.job_id for job in cluster.client.list_jobs()] == [running]


def test_clean_leaves_a_waiting_job_that_another_queue_has(cluster):
    cluster.client.drain()
    waiting = cluster.client.folder(cluster.submit("")).path
    others, killed = (shutil.copytree(waiting, waiting.with_name(name)) for name in ("0000aaaa", "0badc0de"))
    cluster.client.folder(killed.name).submitting.touch()
    subprocess.run(["touch", "-d", "2 days ago", others, killed], check=True)

    assert cluster.client.clean(0) == [killed.name]


def test_clean_does_not_take_an_unset_shell_variable_to_mean_everything(cluster):
    with pytest.raises(InputError, match="is not a duration"):
        cluster.client.clean("")


def test_the_queue_is_private_in_a_home_that_is_not(cluster):
    cluster.home.root.chmod(0o755)

    cluster.run("")

    assert {path.stat().st_mode & 0o077 for path in cluster.home.root.glob("queue.db*")} == {0}


def test_a_script_whose_file_name_is_not_one_line_of_utf_8_runs(cluster):
    job_id = cluster.client.submit(cluster.script("", "caf\udce9\n.py")).job_id

    cluster.finish(job_id)
    assert cluster.client.get_job(job_id).name == "caf??"


def test_paths_truth_values_and_numpys_numbers_are_taken_wherever_text_is(cluster, tmp_path):
    source = "import os, sys; print(*sys.argv[1:], os.environ['DATA'])"

    job_id = cluster.run(source, args=[tmp_path, True, np.int64(3)], env={"DATA": tmp_path}, storage=tmp_path / "copy")

    assert cluster.output(job_id) == f"{tmp_path} True 3 {tmp_path}\n"


def test_none_does_not_stand_for_all_jobs(cluster):
    cluster.client.drain()
    job_id = cluster.submit("")

    for method in (cluster.client.cancel, cluster.client.hold, cluster.client.get_status, cluster.client.get_job):
        with pytest.raises(InputError, match="None does not exist"):
            method(None)

    job = cluster.client.get_job(job_id)
    assert (job.status, job.held) == ("pending", False)


def test_a_link_to_itself_is_not_a_result(cluster):
    job_id = cluster.run("import os; os.symlink('latest', 'latest')")

    with pytest.raises(InputError, match="is not among the results"):
        cluster.client.get_results(job_id, file="latest")


def test_help_shows_the_options_of_submit():
    assert {"script", "requirements", "vram_gb"} < set(inspect.signature(CumulusClient.submit).parameters)


@pytest.mark.parametrize("statement", ["import cumulus", "from cumulus import CumulusClient; CumulusClient()"])
def test_the_client_loads_no_heavy_library(statement):
    heavy = {"torch", "numpy", "pandas", "xgboost", "mlflow"}
    code = f"{statement}; import sys; print(sorted({heavy} & set(sys.modules)))"

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_no_part_of_a_secret_is_left_where_a_reason_is_cut_short(cluster):
    source = "import os; raise ValueError('x' * 270 + os.environ['TOKEN'])"

    job_id = cluster.run(source, "failed", env={"TOKEN": "hf_" + "s3cret" * 6})

    assert "s3cret" not in cluster.client.get_job(job_id).reason
