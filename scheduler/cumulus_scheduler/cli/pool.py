"""Commands for a pool of workstations."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cumulus.errors import CumulusError, InputError
from cumulus.storage.home import Home
from cumulus.text.console import JsonFlag, print_json, printable
from cumulus_scheduler.backends.pool.roles import KINDS, Invitation, Role

if TYPE_CHECKING:
    from cumulus_scheduler.backends.registry import Settings

app = typer.Typer()
pool = typer.Typer(no_args_is_help=True, help="One queue for several workstations, on HTCondor.")
app.add_typer(pool, name="pool")

Name = Annotated[str, typer.Argument(help="A person's name, or with --worker a machine's.")]
WorkerFlag = Annotated[bool, typer.Option("--worker", help="For a machine that lends its GPUs, and cannot submit.")]


@pool.command()
def create(
    address: Annotated[
        str | None, typer.Option(help="HOST:PORT at which the others reach this machine. Default: its address, 9618.")
    ] = None,
) -> None:
    """Start a pool, with this machine as the head that keeps the queue. This home can then submit to it."""
    from cumulus_scheduler.backends.pool import membership

    _settings()
    terms = membership.create(Home.locate(), address)
    print(f"The pool's head is at {terms.address}, and you are its member {terms.name}.")
    print("`cumulus pool invite NAME` lets a person in, and `cumulus pool invite NAME --worker` a machine.")


@pool.command()
def invite(name: Name, worker: WorkerFlag = False) -> None:
    """On the head: print the line with which somebody joins. It is a secret, like a password."""
    from cumulus_scheduler.backends.pool.head.roll import Roll

    print(Roll(Role(Home.locate(), "head")).invite(name, "worker" if worker else "member"))


@pool.command()
def revoke(name: Name, worker: WorkerFlag = False) -> None:
    """On the head: shut a member or a worker out. A member's jobs are cancelled, and a worker's go elsewhere."""
    from cumulus_scheduler.backends.pool import membership

    membership.revoke(Role(Home.locate(), "head"), name, "worker" if worker else "member")


@pool.command()
def join(
    invitation: Annotated[str, typer.Argument(help="The line from `cumulus pool invite`, or - to read it from input.")],
    confine: Annotated[bool, typer.Option("--confine", help="Hide this account's home from the pool's jobs.")] = False,
    allow_keys: Annotated[
        bool, typer.Option("--allow-keys", help="Lend this account although jobs can read its private keys.")
    ] = False,
) -> None:
    """Submit to a pool from this home, or with a worker's invitation, lend this machine's GPUs to it."""
    from cumulus_scheduler.backends.pool import membership

    home, settings = Home.locate(), _settings()
    given = Invitation.parse(sys.stdin.read() if invitation == "-" else invitation)
    if given.kind == "worker":
        membership.join_as_worker(home, given, settings, confine=confine, allow_keys=allow_keys)
        limit = "confined to their own folders" if confine else "and can read and change all that it can"
        print(f"This machine is the worker {given.name}. The pool's jobs run as this account, {limit}.")
        print("`cumulus pool pause` takes it back, and `cumulus pool autostart` has it return after a reboot.")
        return
    if confine or allow_keys:
        raise InputError("invitation", given.name, "is a member's, whose machine runs no jobs", "Leave the flag out.")
    membership.join_as_member(home, given)
    print(f"You are the member {given.name} of the pool at {given.host}:{given.port}.")
    if (backend := _settings().backend) != "pool":
        print(f"Your settings choose the backend {backend}. To submit here, set CUMULUS_BACKEND=pool.")


@pool.command()
def status(json: JsonFlag = False) -> None:
    """Show what this home is in its pool, and the pool's workers and members."""
    from cumulus_scheduler.backends.pool.line import HeadLine
    from cumulus_scheduler.backends.pool.standing import describe

    standings = {str(role.kind): describe(role) for role in _roles()}
    board = HeadLine(Role(Home.locate(), "member")).pool() if "member" in standings else None
    if json:
        print_json({**{kind: asdict(each) for kind, each in standings.items()}, **(asdict(board) if board else {})})
    else:
        from rich.console import Console

        from cumulus_scheduler.jobs.views import members_view, nodes_view

        for kind, each in standings.items():
            print(printable(f"{kind:<7} {each.name} at {each.address}: {each.detail}"))
        if board:
            Console().print(
                "", nodes_view(board.nodes) if board.nodes else "No worker has joined.", "", members_view(board.members)
            )
    raise typer.Exit(not all(each.is_well for each in standings.values()))


@pool.command()
def pause() -> None:
    """Take this worker back: its jobs save and go elsewhere, and no more come."""
    _pause_mark().touch()


@pool.command()
def resume() -> None:
    """Lend this worker again."""
    _pause_mark().unlink(missing_ok=True)


@pool.command()
def start(
    foreground: Annotated[
        bool, typer.Option("--foreground", help="Stay, start them again if they die, and stop them on SIGTERM.")
    ] = False,
) -> None:
    """Start this home's head and worker, as after a reboot."""
    from cumulus.process.signals import PreemptionFlag
    from cumulus_scheduler.backends.pool import membership
    from cumulus_scheduler.backends.pool.daemons import Daemons

    _settings()
    roles = [role for role in _roles() if role.kind != "member"]
    for role in roles:
        membership.start(role)
    if foreground:
        (flag := PreemptionFlag()).install()
        while not flag.wait(5):
            for role in roles:
                Daemons(role).revive()
        stop()


@pool.command()
def stop() -> None:
    """Stop this home's worker, once its jobs have saved, and its head. Jobs on other workers run on."""
    from cumulus_scheduler.backends.pool import membership

    for role in reversed(_roles()):
        membership.stop(role, _settings())


@pool.command()
def autostart() -> None:
    """Install a systemd user unit that runs `cumulus pool start` at boot."""
    from cumulus_scheduler.backends.pool import autostart

    if [role.kind for role in _roles()] == ["member"]:
        raise CumulusError("This home only submits to the pool, so it has nothing to start.")
    failed = autostart.install(Home.locate(), stop)
    print(f"Wrote {autostart.unit_path(Home.locate())}.")
    if failed:
        raise CumulusError(f"systemd did not take it up. Run `{'` and `'.join(failed)}` to see why.")


@pool.command()
def leave(
    force: Annotated[bool, typer.Option("--force", help="Even with jobs that have not ended.")] = False,
) -> None:
    """Leave the pool. A worker's jobs save and go elsewhere. A head stops, and keeps its queue for `create`."""
    from cumulus_scheduler.backends.pool import autostart, membership

    roles = _roles()
    if not force and (unfinished := membership.unfinished(Home.locate())):
        raise CumulusError(f"{unfinished} Wait for that, cancel, or give --force.")
    for role in sorted(roles, key=lambda role: role.kind != "worker"):
        membership.leave(role, _settings())
    autostart.remove(Home.locate())


def _roles() -> list[Role]:
    if roles := [role for kind in KINDS if (role := Role(Home.locate(), kind)).is_taken]:
        return roles
    raise CumulusError(f"{Home.locate().root} is in no pool. `cumulus pool create` starts one, and `join` enters one.")


def _pause_mark() -> Path:
    from cumulus_scheduler.backends.pool.worker.site import pause_mark

    (worker := Role(Home.locate(), "worker")).terms()
    return pause_mark(worker)


def _settings() -> "Settings":
    from cumulus_scheduler.backends.registry import Settings

    return Settings.load(Home.locate())
