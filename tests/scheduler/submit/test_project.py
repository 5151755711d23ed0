import os
import subprocess

import pytest

from cumulus import InputError

TRAIN = """
    import pathlib, hydra, src.model
    @hydra.main(version_base="1.3", config_path="../configs", config_name="train")
    def main(config):
        print(config.seed, config.model.lr, config.model.layers, src.model.NAME)
        pathlib.Path("model.txt").write_text("weights")
    main()
"""


@pytest.fixture
def repository(cluster, monkeypatch):
    files = {
        ".gitignore": "/data\nlogs/\n*.ckpt",
        "src/__init__.py": "",
        "src/model.py": "NAME = 'first'",
        "src/train.py": TRAIN,
        "src/.gitignore": "scratch.py",
        "src/sub/scratch.py": "",
        "configs/train.yaml": "defaults: [_self_, model: small]\nseed: 0",
        "configs/model/small.yaml": "lr: 1\nlayers: []",
        "data/rows.txt": "x" * 2**21,
        "logs/old.log": "",
        "best.ckpt": "",
        ".env": "TOKEN=secret",
        "environment/pyvenv.cfg": "",
    }
    for name, text in files.items():
        cluster.script(text, name)
    subprocess.run(["git", "init", "--quiet"], cwd=cluster.folder, check=True)
    monkeypatch.chdir(cluster.folder)
    cluster.configure(code_size_limit="1Mi")
    return cluster


def test_a_hydra_project_runs_and_is_swept_from_its_snapshot(repository):
    flags = ["--sweep", "model.lr=0.1,0.01", "--sweep", "seed=7", "--sweep", "model.layers=[1,2]", "--vram-gb", 1]
    repository.client.hold(gate := repository.occupy())
    array = repository.command("submit", "src/train.py", *flags).stdout.strip()
    repository.script("NAME = 'edited'", "src/model.py")
    repository.client.cancel(gate)

    repository.finish(array)
    assert [repository.output(f"{array}_{index}") for index in (0, 1)] == [
        f"7 {lr} [1, 2] first\n" for lr in (0.1, 0.01)
    ]
    assert repository.client.get_results(f"{array}_0", "model.txt").read_text() == "weights"


@pytest.mark.parametrize("has_git", [True, False])
def test_what_is_ignored_stays_behind_unless_it_is_named(repository, has_git):
    if not has_git:
        (repository.folder / ".git").rename(repository.folder.parent / "git")
        repository.script("", "pyproject.toml")

    plan = repository.client.dry_run(command=["python", "-m", "src.train", "from=best.ckpt"])

    assert {"src/model.py", "configs/model/small.yaml", "best.ckpt"} <= {*plan.files}
    assert ("src/sub/scratch.py" in plan.files) != has_git
    assert {name: reason.split(";")[0] for name, reason in plan.left_out.items()} == {
        ".env": "looks like a secret",
        "data": "is ignored",
        "logs": "is ignored",
    }


@pytest.mark.parametrize("where", [{"script": "read.py"}, {"command": "python read.py"}])
def test_large_data_is_used_in_place_and_outlives_the_job(repository, where):
    repository.script("print(len(open('data/rows.txt').read()))", "read.py")
    repository.script("", ".gitignore")
    with pytest.raises(InputError, match=r"data/ holds 2 MiB.*the option data"):
        repository.client.submit(**where)

    job_id = repository.client.submit(**where, data=["data"]).job_id
    repository.finish(job_id)
    again = repository.client.rerun(job_id).job_id
    repository.finish(again)

    assert repository.output(job_id) == repository.output(again) == f"{2**21}\n"
    assert repository.client.get_results(job_id).files == {}
    repository.client.clean(0, force=True)
    assert (repository.folder / "data" / "rows.txt").exists()


def test_a_job_runs_in_the_folder_that_it_was_submitted_from(repository, monkeypatch):
    repository.script("open('out.txt', 'w').write(open('../configs/train.yaml').read())", "src/copy_it.py")
    monkeypatch.chdir("src")

    job_id = repository.client.submit("copy_it.py").job_id

    repository.finish(job_id)
    assert list(repository.client.get_results(job_id)) == ["out.txt"]


def test_a_script_that_needs_little_of_a_large_project_still_goes(repository, caplog):
    repository.script("x" * 2**21, "notes.txt")

    assert repository.client.dry_run(repository.script("", "alone.py")).files == ["alone.py"]
    assert "Taking only what alone.py is seen to need" in caplog.text


def test_the_projects_root_hides_no_library_and_a_variable_that_is_read_stays_one(repository):
    repository.script("raise SystemExit('hidden')", "yaml.py")
    script = repository.script("import os, sys, yaml; print(os.environ['fold'], sys.argv[1:])", "tools/fold.py")

    job_id = repository.client.submit(script, sweep={"fold": [3]}).task_ids[0]

    repository.finish(job_id)
    assert repository.output(job_id) == "3 []\n"


def test_an_installed_project_is_imported_from_its_copy_with_what_building_it_made(repository, monkeypatch):
    repository.script("_version.py", "pkg/.gitignore")
    for name in ("test.py", "pkg/__init__.py", "pkg/_version.py"):
        repository.script("", name)
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{repository.folder}")

    job_id = repository.client.submit(
        repository.script("import pkg._version; print(pkg.__path__[0])", "tools/a.py")
    ).job_id

    repository.finish(job_id)
    assert repository.output(job_id) == f"{repository.client.folder(job_id).work}/pkg\n"


@pytest.mark.parametrize("line", ["sys.path.append('lib'); from helper import word", "word = open('word.txt').read()"])
def test_a_script_that_names_things_from_its_own_folder_runs_there(repository, line):
    repository.script("word = 'beside'", "exp/lib/helper.py")
    repository.script("beside", "exp/word.txt")

    job_id = repository.client.submit(repository.script(f"import sys; {line}; print(word)", "exp/a.py")).job_id

    repository.finish(job_id)
    assert repository.output(job_id) == "beside\n"


def test_a_variable_that_a_shell_script_reads_is_not_made_an_override(repository):
    repository.script('echo "${seed:-0}"', "run.sh")

    (task,) = repository.client.submit("run.sh", sweep={"seed": [5]}).task_ids

    repository.finish(task)
    assert repository.output(task) == "5\n"
