"""Who gets in, and what they can reach through the head."""

import shutil
import subprocess
from contextlib import suppress

import pytest

from cumulus import CumulusError, InputError
from cumulus.storage.home import Home
from cumulus_scheduler.backends.pool import autostart, condor, membership, post
from cumulus_scheduler.backends.pool.condor import CondorError, Head, RefusedError
from cumulus_scheduler.backends.pool.line import HeadLine
from cumulus_scheduler.backends.pool.roles import Invitation, Role
from waiting import until

pytestmark = [pytest.mark.xdist_group("pool"), pytest.mark.system]


def head_for(pool, tokens):
    terms = pool.head.terms()
    return Head(terms.host, terms.port, tokens)


def test_a_member_sees_how_much_another_uses_and_can_neither_see_nor_change_their_job(member, other):
    job_id = member.occupy(vram_gb=3, env={"TOKEN": "a secret value"})

    assert other.client.list_jobs() == []
    assert [member.name, "1", "0", "3.0", "GiB"] in map(str.split, other.command("jobs").stdout.splitlines())
    for kind, fields in {"cancel": {}, "hold": {"held": True}, "set_priority": {"priority": 1}}.items():
        with pytest.raises(CumulusError, match="does not exist"):
            HeadLine(Role(other.home, "member")).ask(kind, job_ids=[job_id], **fields)
    with pytest.raises(CumulusError, match="Only the pool's head"):
        other.client.drain()
    head = head_for(member.pool, Role(other.home, "member").tokens)
    (attempt,) = head.jobs(f'CumulusAttempt == "{job_id}.1"', ["ClusterId"])
    for command in ("condor_rm", "condor_vacate_job", "condor_transfer_data"):
        with suppress(CondorError):
            head.act(command, [attempt["ClusterId"]], cwd=other.folder)
    assert "secret value" not in head._to_queue("condor_q", "-allusers", "-long")

    member.dismiss(job_id)
    assert member.client.get_job(job_id).attempt == 1
    assert list(other.folder.iterdir()) == []


def test_a_window_shows_nothing_outside_its_owners_folder(member, other):
    pool, folder = member.pool, other.folder
    head, key = head_for(pool, Role(other.home, "member").tokens), pool.head.path / "keys" / "POOL"
    for name in (f"../member-{member.name}@pool/jobs", str(key), "jobs/../../../roll.json"):
        with pytest.raises(CondorError, match="`cumulus submit` alone"):
            post.receive(head, [name], folder)

    paths = {f"MY.{name}": condor.quoted(str(key)) for name in ("Out", "Err", "SpooledOutputFiles", "UserLog")}
    window = {"hold": "true", "MY.SUBMIT_Iwd": '"."', "MY.TransferOutput": '"pool"', **paths}
    number = head.submit({**window, "MY.Iwd": condor.quoted(str(key.parent))}, folder=folder)
    for name in ("TransferOutput", "Iwd", "Out", "SpooledOutputFiles", "Requirements"):
        with pytest.raises(CondorError):
            head._to_queue("condor_qedit", f"{number}.0", name, condor.quoted(str(key)))
    head.act("condor_transfer_data", [number], cwd=folder)

    assert [path.name for path in folder.iterdir()] == ["pool"]


def test_a_workers_token_cannot_submit_and_nobody_without_a_token_can_look(small_pool, tmp_path):
    with pytest.raises(CondorError):
        post.send(head_for(small_pool, small_pool.worker.tokens), tmp_path, "greet")
    assert head_for(small_pool, small_pool.worker.tokens).machines(["Name"])
    for look in (lambda head: head.machines(["Name"]), lambda head: head.jobs("true", ["ClusterId"])):
        with pytest.raises(RefusedError):
            look(head_for(small_pool, tmp_path))


def test_a_revoked_member_is_shut_out_and_their_job_ends_until_they_are_invited_again(member, tmp_path):
    pool, job_id = member.pool, member.occupy()
    old = pool.command(pool.head, "invite", member.name)

    pool.command(pool.head, "revoke", member.name)

    def is_shut_out():
        process = member.start_command("jobs")
        return "does not let" in process.communicate()[1]

    until(is_shut_out)
    until(lambda: not any((pool.worker.path / "execute").iterdir()), "its job to end")
    member.command("pool", "leave")
    assert "may be revoked" in member.command("pool", "join", old, expect=2).stderr
    member.command("pool", "join", pool.command(pool.head, "invite", member.name))
    member.finish(job_id, "cancelled")


def test_a_revoked_worker_gets_no_more_jobs(member):
    pool = member.pool
    with pool.further_worker("lent", "simulated_gpus = [48]"):
        job_id = member.occupy(vram_gb=40)

        pool.command(pool.head, "revoke", "lent", "--worker")

        waiting = member.wait_until(job_id, lambda job: "No worker that could run it" in job.reason)
        assert (waiting.evictions, [node.name for node in member.client.list_nodes()]) == (1, ["desk"])


def test_only_the_variables_that_were_given_travel(member, monkeypatch):
    monkeypatch.setenv("LAPTOP_SECRET", "stays at home")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:9")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "stays at home")
    source = """
        import os, pathlib
        files = pathlib.Path(os.environ["CUMULUS_JOB_FOLDER"]).glob("*.json")
        print(os.environ["GIVEN"], "stays at" + " home" in repr([os.environ, *(path.read_text() for path in files)]))
    """

    assert member.output(member.run(source, env={"GIVEN": "yes"})) == "yes False\n"


def test_a_letter_that_makes_no_sense_is_refused_and_the_queue_goes_on(member):
    line = HeadLine(Role(member.home, "member"))
    with pytest.raises(CumulusError, match="earlier release"):
        line.ask("record_ending")
    with pytest.raises(CumulusError, match="validation error"):
        line.ask("submit", order={"jobs": 3})

    member.run("")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"storage": "/tmp/runs"}, "a folder of this machine"),
        ({"requirements": ["x @ file:///tmp"]}, "cannot get it"),
        ({"gpu_count": 2}, "can never run in this pool"),
    ],
)
def test_what_needs_the_submitters_machine_or_more_than_a_worker_has_is_refused(member, options, words):
    with pytest.raises(InputError, match=words):
        member.submit("", **options)


def test_the_commands_say_what_is_wrong(member, tmp_path):
    invitation = member.pool.command(member.pool.head, "invite", "desk", "--worker")
    for words, problem in {
        ("join", invitation[:-40]): "is not whole",
        ("join", invitation, "--allow-keys"): "is in the pool already",
        ("join", invitation): "could read",
        ("create",): "is a member of the pool at",
        ("invite", "kim"): "is not a pool's head",
        ("pause",): "is not a pool's worker",
        ("autostart",): "nothing to start",
    }.items():
        assert problem in member.command("pool", *words, expect=2).stderr
    assert member.json("pool", "status")["member"]["is_well"]
    with pytest.raises(InputError, match="cannot be listened on"):
        membership.create(Home(tmp_path / "new"), member.pool.head.terms().address)
    with pytest.raises(InputError, match="cannot take"):
        membership.create(Home(tmp_path / "with space"), None)


def test_an_invitation_survives_being_wrapped_and_its_errors_do_not_show_it():
    invitation = Invitation(kind="worker", name="desk", host="lab1", port=9618, token="abc" * 40)
    text = str(invitation)

    assert Invitation.parse(f" {text[:60]}\r\n{text[60:]}\n") == invitation
    with pytest.raises(InputError) as error:
        Invitation.parse(text[:-9])
    assert text[20:40] not in str(error.value)


def test_the_unit_is_one_that_systemd_takes(tmp_path, monkeypatch):
    if not (analyze := shutil.which("systemd-analyze")):
        pytest.skip("needs systemd-analyze")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    home = Home(tmp_path / "100%")

    assert len(autostart.install(home, pytest.fail)) == 2

    checked = subprocess.run([analyze, "verify", autostart.unit_path(home)], capture_output=True, text=True)
    assert (checked.returncode, checked.stderr) == (0, "")
    autostart.remove(home)
    assert not autostart.unit_path(home).exists()
