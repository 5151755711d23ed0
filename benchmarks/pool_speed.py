"""How quickly a pool starts a job and gives a machine back, and how the head's pass grows with the pool.

    sudo python -m benchmarks.pool_speed --repeats 10
    python -m benchmarks.pool_speed --repeats 0        # only the pass, which needs neither root nor HTCondor

The first two use real daemons, on machines that are namespaces and have simulated GPUs. The pass is over simulated
ads, and leaves out the two calls to HTCondor that fetch them.
"""

import argparse
import json
import random
import statistics
import sys
import time
from pathlib import Path

from benchmarks.lab import Lab, obstacle
from benchmarks.scratch import scratch_home, wait_for
from cumulus.storage.home import Home
from cumulus.units import GIB
from cumulus_scheduler.backends.local import changes
from cumulus_scheduler.backends.local.queue import Queue
from cumulus_scheduler.backends.pool.head.placer import Placer
from cumulus_scheduler.backends.pool.offer import Offer
from cumulus_scheduler.backends.pool.order import Order
from cumulus_scheduler.backends.pool.packs import Shelf
from cumulus_scheduler.backends.pool.roles import Role, Terms, identity
from cumulus_scheduler.jobs.job import Job
from cumulus_scheduler.jobs.reports import GpuReport
from cumulus_scheduler.jobs.spec import JobSpec
from cumulus_scheduler.placement import Request, Share

_SCRIPT = """\
import os, pathlib, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
if os.environ["CUMULUS_ATTEMPT"] == "1":
    pathlib.Path("/var/tmp/started").write_text(str(time.time()))
    signal.sigwait([signal.SIGTERM])
    pathlib.Path("/var/tmp/signalled").write_text(str(time.time()))
"""
_MEMBERS = [f"member{number}" for number in range(10)]
_WAITING_FOR_EACH_WORKER = 5


def latencies(repeats: int) -> dict[str, dict[str, float]]:
    """From before the command starts, so they include its own start."""
    seconds: dict[str, list[float]] = {"submit to start": [], "pause to signal": []}
    with Lab.with_pool() as lab:
        worker, laptop = lab.worker("ada"), lab.member("kim")
        laptop.write(laptop.project / "job.py", _SCRIPT)

        def moment(name: str) -> float:
            mark = worker.disk / name
            found = float(wait_for(lambda: mark.read_text() if mark.exists() else None))
            mark.unlink()
            return found

        for _ in range(repeats):
            time.sleep(random.uniform(2, 4))  # So that it does not keep step with any timer.
            began, job_id = time.time(), laptop.cumulus("submit", "job.py", "--vram-gb", 2)
            seconds["submit to start"].append(moment("started") - began)
            time.sleep(random.uniform(1, 2))
            began, _ = time.time(), worker.cumulus("pool", "pause")
            seconds["pause to signal"].append(moment("signalled") - began)
            worker.cumulus("pool", "resume")
            laptop.cumulus("wait", job_id)
    return {
        name: {"median": round(statistics.median(all), 2), "worst": round(max(all), 2)} for name, all in seconds.items()
    }


def pass_milliseconds(workers: int) -> float:
    """CPU time. Each worker has two busy GPUs and five waiting jobs of ten members, and one job's state has changed."""
    with scratch_home("") as home, Queue(Home((head := Role(home, "head")).path)) as queue:
        head.take(Terms(name="head", host="127.0.0.1", port=1))
        placer, draw, names = Placer(head, queue), random.Random(1), [f"desk{number}" for number in range(workers)]
        cards = [GpuReport(id=f"GPU-{index}", index=index, model="card", memory_bytes=24 * GIB) for index in range(2)]
        offer = Offer(cpus=16, ram_bytes=64 * GIB, gpus=cards).encode()
        places = [(name, card.id) for name in names for card in cards]
        for number in range(len(places) + _WAITING_FOR_EACH_WORKER * workers):
            job = _job(f"{number:08x}", size := draw.randint(13, 24) * GIB)
            order = Order(jobs=[job.to_record()[0]], environment={}, destination={})
            placer.store.add(_MEMBERS[number % len(_MEMBERS)], job.job_id, order, Shelf(Path(home.root, "none")))
            queue.add([job])
            for name, card_id in places[number : number + 1]:
                changes.start(queue, job.job_id, Share(name, (card_id,), (size,)), "", 0)
        times = []
        for turn in range(11):
            common = {"LastHeardFrom": time.time(), "DaemonStartTime": 1, "CumulusOffer": offer}
            ads = [{"AuthenticatedIdentity": identity("worker", name), **common} for name in names]
            queue.update(job.job_id, priority=1 + turn % 2)
            began = time.process_time()
            placer.machines.update(ads, set(names))
            placer.place(_MEMBERS)
            times.append(time.process_time() - began)
    return round(1000 * statistics.median(times[1:]), 1)


def _job(job_id: str, size: int) -> Job:
    return Job(
        job_id=job_id,
        name="job",
        spec=JobSpec("job.py", preemptible=False),
        submitted_at=time.time(),
        python="",
        fingerprint="",
        request=Request(vram_bytes=size),
        sizing="",
        grace_seconds=30,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=10)
    repeats = parser.parse_args().repeats
    if repeats and (problem := obstacle()):
        sys.exit(f"This {problem}.")
    passes = {workers: pass_milliseconds(workers) for workers in (10, 50, 100, 200)}
    report = {"pass over simulated ads, ms by workers": passes, "seconds": latencies(repeats) if repeats else None}
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
