"""One pass over the queue."""

from collections.abc import Sequence
from dataclasses import fields
from itertools import groupby
from operator import attrgetter

import numpy as np

from cumulus_scheduler.placement import reasons
from cumulus_scheduler.placement.backfill import places_to_hold
from cumulus_scheduler.placement.cluster import Cluster, Footprint, Spot, Tenants
from cumulus_scheduler.placement.eviction import make_room, may_evict
from cumulus_scheduler.placement.policy import Policy
from cumulus_scheduler.placement.records import Decision, Evict, Node, Request, Running, Start, Wait, Waiting
from cumulus_scheduler.placement.screen import Screen

# This many different blocked requests get a place held and a full explanation. The rest do as they move up.
_FRONT_OF_QUEUE = 16
# Past this many, putting each job's sizes into words would be most of the pass.
_DESCRIBED = 1000
_FAR_BACK = f"There is no room for it, and at least {_DESCRIBED:,} jobs are ahead in the queue."
# Bounds the pass if a long queue is full of different requests that pass the screen without fitting.
_MOST_FAILED_ATTEMPTS = 200
# Finding victims takes a millisecond. After this many searches a pass decides nothing new, and the next one goes on.
_MOST_EVICTING = 12

# Quicker to look up than the dataclass, whose hash and equality are Python code.
_as_tuple = attrgetter(*(field.name for field in fields(Request)))


def schedule(
    nodes: Sequence[Node],
    running: Sequence[Running],
    waiting: Sequence[Waiting],
    *,
    now: float,
    past: Sequence[Request] = (),
) -> list[Decision]:
    """A `Start` or a `Wait` for every waiting job, in queue order, and an `Evict` for every job that must make room.

    The starts fit together at once, beside all running jobs, stopping or not. A job that evicts waits until its
    victims are gone. A pass that evicts may leave the jobs further back to the next one, which should follow at once.
    `past` holds the requests of earlier submissions, oldest first: it says what to leave room for.
    The queue runs by priority, then evictions, then submission; ties keep the order of `waiting`.
    """
    queue = sorted(waiting, key=attrgetter("submitted_at"))
    queue.sort(key=attrgetter("evictions"), reverse=True)
    queue.sort(key=attrgetter("priority"), reverse=True)
    return _Pass(nodes, running, now, Policy(past)).decide(queue)


class _Pass:
    def __init__(self, nodes: Sequence[Node], running: Sequence[Running], now: float, policy: Policy) -> None:
        self._now, self._policy = now, policy
        empty = Cluster(nodes)
        self._tenants = tenants = Tenants(empty, running)
        # `actual` is what is free now. `promised` is what will be once the stopping jobs have gone and the waiting
        # jobs have what is being kept for them. A job may start only in what both have free.
        self._actual = empty.with_free(empty.free - tenants.held_by(np.ones(len(running), bool)))
        self._promised = empty.with_free(empty.free - tenants.held_by(tenants.staying))
        self._ever = self._screen = Screen(empty)
        self._at_once = Screen(empty.with_free(self._actual.free.copy()))
        self._evictable = np.zeros(len(running), bool)
        self._claims: dict[str, tuple[list[Spot], Footprint]] = {}
        self._kept_for: dict[str, None] = {}
        self._explained = self._offered_a_hold = self._failed_attempts = self._evicting = 0
        self._is_far_back = False
        self._decisions: list[Decision] = []

    def decide(self, queue: list[Waiting]) -> list[Decision]:
        for job in queue:
            if job.claim:
                self._renew_claim(job)
        for priority, jobs in groupby(queue, attrgetter("priority")):
            outranked = [may_evict(priority, victim, self._now) for victim in self._tenants.jobs]
            self._evictable = np.array(outranked, bool) & self._tenants.staying
            self._refresh_screen()
            blocked: dict[object, str] = {}
            for job in jobs:
                if job.claim and job.job_id in self._claims:
                    if self._use_claim(job):
                        self._refresh_screen()
                        blocked.clear()
                    continue
                if self._is_far_back and not self._may_fit(job):
                    self._decisions.append(Wait(job.job_id, _FAR_BACK))
                    continue
                key = _as_tuple(job.request)
                reason = blocked.get(key)
                if reason is None:
                    if self._may_fit(job) and self._attempt(job):
                        continue
                    reason = blocked[key] = self._block(job)
                self._decisions.append(Wait(job.job_id, reason))
        return self._decisions

    def _refresh_screen(self) -> None:
        """Screen by the most that a job of the present priority could get."""
        free = self._promised.free + self._tenants.held_by(self._evictable)
        if not np.array_equal(free, self._screen.cluster.free):
            self._screen = Screen(self._promised.with_free(free))

    def _may_fit(self, job: Waiting) -> bool:
        has_time = self._failed_attempts < _MOST_FAILED_ATTEMPTS and self._evicting < _MOST_EVICTING
        return has_time and self._screen.passes(job.request)

    def _attempt(self, job: Waiting) -> bool:
        if self._start(job) or self._clear_a_place(job):
            return True
        stale = self._screen
        self._refresh_screen()
        self._failed_attempts += self._screen is stale
        return False

    def _open(self) -> Cluster:
        return self._actual.with_free(np.minimum(self._actual.free, self._promised.free))

    def _start(self, job: Waiting, claimed: list[Spot] | None = None) -> bool:
        if not self._at_once.passes(job.request):
            return False
        is_clear = claimed and self._actual.fits_at(job.request, claimed)
        spots = claimed if is_clear else self._policy.place(self._open(), job.request)
        if spots is None:
            return False
        shares = self._actual.shares(job.request, spots)
        footprint = self._actual.footprint(job.request, shares)
        self._actual.book(footprint)
        self._promised.book(footprint)
        self._decisions.append(Start(job.job_id, shares, reasons.started(job.request, shares)))
        return True

    def _clear_a_place(self, job: Waiting) -> bool:
        """Have the job wait for jobs that are stopping anyway, or else for the ones that it evicts."""
        if spots := self._policy.place(self._promised, job.request):
            self._await(job, spots, claim=False)
            return True
        room = make_room(self._promised, self._tenants, self._evictable, job.request)
        if room is None:
            return False
        spots, victims = room
        self._evicting += 1
        for index in victims:
            victim = self._tenants.jobs[index]
            self._tenants.staying[index] = self._evictable[index] = False
            self._promised.release(self._tenants.footprints[index])
            self._decisions.append(Evict(victim.job_id, job.job_id, reasons.evicted(victim, job)))
        self._await(job, spots, claim=True)
        return True

    def _await(self, job: Waiting, spots: list[Spot], *, claim: bool) -> None:
        shares = self._promised.shares(job.request, spots)
        footprint = self._promised.footprint(job.request, shares)
        lacking = self._open().lacking(footprint)
        leaving = [self._tenants.jobs[each].job_id for each in self._tenants.holding(lacking, ~self._tenants.staying)]
        self._keep(job, footprint)
        self._decisions.append(
            Wait(job.job_id, reasons.clearing(job.request, shares, leaving), shares if claim else ())
        )

    def _keep(self, job: Waiting, footprint: Footprint) -> None:
        self._promised.book(footprint)
        self._kept_for[job.job_id] = None

    def _renew_claim(self, job: Waiting) -> None:
        """Keep a claimed place, unless it has been drained, lost or taken by other people since."""
        spots = self._promised.spots(job.claim)
        complete = [len(spot.gpus) for spot in spots] == [job.request.gpu_count] * job.request.num_nodes
        if complete and self._promised.fits_at(job.request, spots):
            footprint = self._promised.needs(job.request, spots)
            self._claims[job.job_id] = spots, footprint
            self._keep(job, footprint)

    def _use_claim(self, job: Waiting) -> bool:
        """Returns whether the job starts: at its place, or elsewhere, which leaves that to others."""
        spots, footprint = self._claims.pop(job.job_id)
        self._promised.release(footprint)
        del self._kept_for[job.job_id]
        if self._start(job, spots):
            return True
        self._await(job, spots, claim=True)
        return False

    def _block(self, job: Waiting) -> str:
        """Hold a place for a job that cannot run, if it is due one, and say why it waits."""
        request = job.request
        places: Sequence[list[Spot]] = ()
        if self._offered_a_hold < _FRONT_OF_QUEUE and self._ever.passes(request):
            self._offered_a_hold += 1
            places = places_to_hold(self._promised, self._tenants, self._evictable, job, self._now)
        self._explained += 1
        self._is_far_back = self._explained > _DESCRIBED and self._offered_a_hold == _FRONT_OF_QUEUE
        if self._explained > _FRONT_OF_QUEUE and not places:
            return reasons.queued(request) if self._explained <= _DESCRIBED else _FAR_BACK
        if self._actual.fits(request):
            reason = reasons.behind(request, list(self._kept_for))
        else:
            held = self._actual.shares(request, [spot for spots in places for spot in spots])
            reason = reasons.blocked(self._actual, request, held)
        for spots in places:
            self._keep(job, self._promised.needs(request, spots))
        return reason
