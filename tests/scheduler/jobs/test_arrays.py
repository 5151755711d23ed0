"""The folders of an array's tasks are written when they are needed."""

from cumulus.tracking.destination import Destination
from cumulus_scheduler.jobs.timeline import read_timeline


def test_a_waiting_task_gets_its_folder_when_it_is_looked_at(cluster, home):
    cluster.occupy()
    array = cluster.submit("", sweep={"--lr": [1, 2], "SEED": [3, 4]}, env={"TOKEN": "a secret"})
    assert [path.name for path in home.jobs.glob(f"{array}*")] == [f"{array}_0"]

    folder = cluster.client.folder(f"{array}_3")

    assert (folder.job().spec.args, folder.job().task_index) == (["--lr", "2"], 3)
    assert {"SEED": "4", "TOKEN": "a secret"}.items() <= folder.environment().items()
    assert Destination.load(folder).secrets == ["a secret"]
    assert [(moment.status, moment.time) for moment in read_timeline(folder)] == [
        ("pending", folder.job().submitted_at)
    ]
    assert not cluster.client.folder(f"{array}_4").path.exists()


def test_a_task_that_was_cancelled_without_a_folder_has_that_in_its_timeline(cluster, home):
    cluster.occupy()
    array = cluster.submit("", array=3)
    cluster.client.cancel(array)

    for task in cluster.client.list_jobs(array):
        assert [moment.status for moment in read_timeline(cluster.client.folder(task.job_id))] == [
            "pending",
            "cancelled",
        ]
    assert len(cluster.client.clean(0, force=True)) == 3
    assert not list(home.jobs.glob(f"{array}*"))
