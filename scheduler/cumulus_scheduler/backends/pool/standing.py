"""How a home's part in a pool is going, for `cumulus pool status` and `cumulus doctor`."""

from contextlib import suppress
from dataclasses import dataclass

from cumulus.errors import CumulusError
from cumulus.storage.locks import ProcessLock
from cumulus_scheduler.backends.pool.daemons import Daemons
from cumulus_scheduler.backends.pool.line import HeadLine
from cumulus_scheduler.backends.pool.membership import listed_offer
from cumulus_scheduler.backends.pool.order import ASSIGNMENT, assigned_job
from cumulus_scheduler.backends.pool.roles import Role


@dataclass(frozen=True)
class Standing:
    name: str
    address: str
    is_well: bool
    detail: str


def describe(role: Role) -> Standing:
    terms = role.terms()
    try:
        return Standing(terms.name, terms.address, True, _detail(role))
    except CumulusError as error:
        return Standing(terms.name, terms.address, False, str(error))


def _detail(role: Role) -> str:
    if role.kind == "member":
        HeadLine(role).refresh()
        return "connected"
    if not (daemons := Daemons(role)).master():
        raise CumulusError("It is not running. `cumulus pool start` starts it.")
    if role.kind == "head":
        if not ProcessLock(role.path / "placer.lock").is_held():
            raise daemons.failure("Its placer is not running.")
        return "running"
    if (offer := listed_offer(role)) is None:
        raise daemons.failure("The head has not heard from it lately.")
    jobs = []
    for assignment in role.path.glob(f"execute/*/{ASSIGNMENT}"):
        with suppress(KeyError, CumulusError):  # It is just arriving or leaving.
            jobs.append(assigned_job(assignment))
    state = (
        offer.closed.removeprefix("is ")
        if offer.closed
        else f"lending {len(offer.gpus)} GPU{'s' * (len(offer.gpus) != 1)}"
    )
    return f"{state}, with {', '.join(jobs) or 'no jobs'}"
