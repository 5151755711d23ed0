"""Founding, joining and leaving a pool."""

import getpass
import ipaddress
import logging
import multiprocessing
import re
import shutil
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from cumulus.errors import CumulusError, InputError
from cumulus.storage.home import Home
from cumulus_scheduler.backends.pool import condor
from cumulus_scheduler.backends.pool.condor import CondorError, Head, RefusedError
from cumulus_scheduler.backends.pool.configuration import UPLOAD_SECONDS, check_path
from cumulus_scheduler.backends.pool.daemons import Daemons
from cumulus_scheduler.backends.pool.head.roll import Roll
from cumulus_scheduler.backends.pool.line import HeadLine
from cumulus_scheduler.backends.pool.offer import SILENT_SECONDS, Offer, decode_offer
from cumulus_scheduler.backends.pool.options import PoolSettings
from cumulus_scheduler.backends.pool.roles import Invitation, Kind, Role, Terms, identity, machine_environment
from cumulus_scheduler.backends.pool.worker.berths import berth_for, clear_abandoned
from cumulus_scheduler.backends.pool.worker.keys import private_keys
from cumulus_scheduler.backends.pool.worker.site import has_guests, leaving_mark, shut_in

DEFAULT_PORT = 9618
_PATIENCE_SECONDS = 90

logger = logging.getLogger("cumulus")


def create(home: Home, address: str | None) -> Terms:
    """This home becomes the head, and a member under its account's name."""
    head = Role(home, "head")
    for role in (head, Role(home, "member")):
        _must_be_free(role)
    check_path(head)
    condor.program("condor_master")
    host, port = _parse_address(address)
    name = re.sub("[^a-z0-9]+", "-", getpass.getuser().lower()).strip("-")[:40] or "head"
    home.create()
    head.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    head.take(terms := Terms(name=name, host=host, port=port, environment=machine_environment()))
    try:
        (roll := Roll(head)).found()
        invitation = roll.invite(name, "member")
        start(head)
        join_as_member(home, invitation)
    except BaseException:
        Daemons(head).stop()
        head.give_up()
        raise
    return terms


def start(role: Role) -> None:
    """Returns once the head answers, or once it has heard from the worker."""
    leaving_mark(role).unlink(missing_ok=True)
    (daemons := Daemons(role)).start()
    if role.kind == "head":
        _await(lambda: _head_of(role).jobs("false", ["ClusterId"]) == [], daemons, "The head did not start.")
    else:
        _await(lambda: listed_offer(role) is not None, daemons, "The head has not heard from this worker.")


def join_as_member(home: Home, invitation: Invitation) -> None:
    member = Role(home.create(), "member")
    _accept(member, invitation)
    member.take(Terms(name=invitation.name, host=invitation.host, port=invitation.port))
    try:
        HeadLine(member).ask("greet")
    except BaseException:
        shutil.rmtree(member.path)
        raise
    if (worker := Role(home, "worker")).is_taken and not worker.terms().is_confined:
        logger.warning(
            "This home is also a worker, whose jobs can read %s. Join it with --confine to prevent that.", home.pool
        )


def join_as_worker(
    home: Home, invitation: Invitation, settings: PoolSettings, *, confine: bool, allow_keys: bool
) -> None:
    worker = Role(home, "worker")
    check_path(worker)
    condor.program("condor_master")
    if not (confine or allow_keys) and (keys := private_keys(Path.home(), home)):
        raise CumulusError(
            f"The pool's jobs would run as {getpass.getuser()}, and could read {keys[0]}. Give --confine to hide "
            "this account's home from them, or join from an account that has nothing to lose. --allow-keys lends it "
            "as it is."
        )
    home.create()
    _accept(worker, invitation)
    terms = Terms(
        name=invitation.name,
        host=invitation.host,
        port=invitation.port,
        environment=machine_environment(),
        is_confined=confine,
    )
    worker.take(terms)
    try:
        if listed_offer(worker):
            raise InputError(
                "worker", invitation.name, "is in the pool already", "Each machine needs its own invitation."
            )
        if confine:
            _check_confinement(worker, settings)
        start(worker)
    except BaseException:
        Daemons(worker).stop()
        worker.give_up()
        raise


def stop(role: Role, settings: PoolSettings, *, for_good: bool = False) -> None:
    """A worker's jobs save and leave first."""
    daemons = Daemons(role)
    if role.kind == "worker":
        leaving_mark(role).write_text("for good" if for_good else "")
        deadline = time.monotonic() + settings.grace_seconds + UPLOAD_SECONDS
        with suppress(CondorError):
            while daemons.master() and time.monotonic() < deadline and not _has_left(role, for_good):
                time.sleep(0.2)
    daemons.stop()
    if role.kind == "worker":
        clear_abandoned(settings.job_parent)


def revoke(head: Role, name: str, kind: Kind) -> None:
    if (kind, name) == ("member", head.terms().name):
        raise InputError("member", name, "is the head itself", "`cumulus pool leave` ends the pool.")
    Roll(head).revoke(name, kind)
    Daemons(head).reconfigure()


def unfinished(home: Home) -> str | None:
    """What leaving would cut short."""
    if not (member := Role(home, "member")).is_taken:
        return None
    line = HeadLine(member)
    try:
        line.refresh()
    except CumulusError:
        return None
    if Role(home, "head").is_taken and (
        busy := [each.name for each in line.pool().members if each.running + each.waiting]
    ):
        return f"Jobs of {', '.join(busy)} have not ended."
    jobs = [job.job_id for job in line.jobs().jobs if not job.status.is_final]
    return f"Job {jobs[0]} has not ended." if jobs else None


def leave(role: Role, settings: PoolSettings) -> None:
    """A head keeps its queue and its key, so `create` takes them up again."""
    if role.kind == "head":
        Daemons(role).stop()
        role.give_up()
        return
    if role.kind == "worker":
        stop(role, settings, for_good=True)
    shutil.rmtree(role.path)


def listed_offer(worker: Role) -> Offer | None:
    """What the head now knows of it."""
    is_this = f"AuthenticatedIdentity == {condor.quoted(identity('worker', worker.terms().name))}"
    ads = _head_of(worker).machines(["CumulusOffer"], f"{is_this} && time() - LastHeardFrom < {SILENT_SECONDS}")
    offers = [decode_offer(ad["CumulusOffer"]) for ad in ads if "CumulusOffer" in ad]
    return offers[0] if offers else None


def _has_left(worker: Role, for_good: bool) -> bool:
    if has_guests(worker) or ((offer := listed_offer(worker)) and not offer.closed):
        return False
    time.sleep(3 * for_good)  # For the placer to see that it should forget this worker.
    return True


def _head_of(role: Role) -> Head:
    terms = role.terms()
    return Head(terms.host, terms.port, role.tokens)


def _must_be_free(role: Role) -> None:
    if role.is_taken:
        problem = f"{role.home.root} is a {role.kind} of the pool at {role.terms().address} already."
        raise CumulusError(f"{problem} Run `cumulus pool leave` first, or use another CUMULUS_HOME.")


def _accept(role: Role, invitation: Invitation) -> None:
    _must_be_free(role)
    role.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    condor.write_secret(role.tokens / "token", f"{invitation.token}\n".encode())
    try:
        Head(invitation.host, invitation.port, role.tokens).jobs("false", ["ClusterId"])
    except CondorError as error:
        shutil.rmtree(role.tokens)
        if isinstance(error, RefusedError):
            raise CumulusError(
                "The head does not take this invitation. It may be revoked: ask for a new one."
            ) from None
        raise


def _await(condition: Callable[[], bool], daemons: Daemons, problem: str) -> None:
    deadline, last = time.monotonic() + _PATIENCE_SECONDS, ""
    while time.monotonic() < deadline:
        try:
            if condition():
                return
        except CondorError as error:
            last = f" {error}"
        time.sleep(0.2)
        if not daemons.master():
            break
    raise daemons.failure(problem + last)


def _check_confinement(worker: Role, settings: PoolSettings) -> None:
    with berth_for(settings.job_parent, "trial") as berth:
        (folder := berth / "job").mkdir()
        trial = multiprocessing.get_context("fork").Process(target=shut_in, args=[worker, folder])
        trial.start()
        trial.join()
    if trial.exitcode:
        fix = "Have its administrator allow user namespaces, or join from an account that has nothing to lose."
        raise CumulusError(f"Jobs cannot be confined on this machine. {fix}")


def _parse_address(address: str | None) -> tuple[str, int]:
    """One that this machine can listen on."""
    host, _, port = (address or "").partition(":")
    fix = (
        f"Give this machine's name or IPv4 address as the others reach it, and a free port, as in lab1:{DEFAULT_PORT}."
    )
    if port and not (port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError("--address", address, "has no valid port", fix)
    host, number = host or _own_address(), int(port or DEFAULT_PORT)
    try:
        with socket.create_server((host, number)) as probe:
            bound = ipaddress.ip_address(probe.getsockname()[0])
    except (OSError, UnicodeError) as error:
        raise InputError("--address", f"{host}:{number}", f"cannot be listened on ({error})", fix) from None
    if bound.is_unspecified or (bound.is_loopback and host not in (str(bound), "localhost")):
        raise InputError(
            "--address", f"{host}:{number}", f"stands for {bound} here, which no other machine can use", fix
        )
    return host, number


def _own_address() -> str:
    up = [name for name, state in psutil.net_if_stats().items() if state.isup]
    real = [name for name in up if not name.startswith(("lo", "docker", "br-", "virbr", "podman"))]
    found = (
        each.address for name in real for each in psutil.net_if_addrs().get(name, ()) if each.family == socket.AF_INET
    )
    return next(found, "127.0.0.1")
