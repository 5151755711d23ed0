"""Runs mixed jobs in a pool whose machines lose power and links, and checks each against an undisturbed run.

    sudo python -m benchmarks.chaos_pool --jobs 50 --faults 100 --seed 1

The daemons are real, each machine is a set of namespaces, and the GPUs are simulated. The exit status is 1 if anything
went wrong. A job counts as doubled if its timeline has two endings, or if it turns up though its submit failed.
"""

import argparse
import json
import random
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.lab import Lab, Machine, obstacle

_SCRIPTS = Path(__file__).with_name("chaos_jobs")
_BUG = "this script has a bug"
_KINDS = {"plain": (20, "plain.py"), "buggy": (5, "plain.py"), "loop": (67, "loop.py"), "Lightning": (8, "fit.py")}
_VIOLATIONS = ("wrong_result", "wrong_cause", "lost", "doubled", "left_running", "overbooked")
_LOST_SECONDS = 15
_UNFINISHED_AT_ONCE = 6
_PATIENCE_SECONDS = 600


class Faults:
    """Each returns whether it found something to strike."""

    def __init__(self, lab: Lab, workers: list[Machine], generator: random.Random) -> None:
        self._head, self._workers, self._random = lab.head, workers, generator
        self._repairs: dict[Machine, tuple[float, Callable[[], object]]] = {}
        self.weights: dict[Callable[[], bool], float] = {
            self.kill_job: 4,
            self.kill_runner: 3,
            self.owner_returns: 4,
            self.cut_worker_power: 2,
            self.cut_worker_link: 2,
            self.cut_head_link: 1,
            self.kill_placer: 2,
            self.kill_head_daemon: 2,
            self.cut_head_power: 1,
        }

    def repair(self, *, everything: bool = False) -> None:
        """The head first, since a worker's start waits for it."""
        for machine, (due, action) in sorted(self._repairs.items(), key=lambda item: item[0] is not self._head):
            if (everything or time.monotonic() >= due) and (machine is self._head or self.is_head_well):
                del self._repairs[machine]
                action()

    @property
    def is_head_well(self) -> bool:
        return self._head not in self._repairs

    def kill_job(self) -> bool:
        return self._kill(self._busy(), "python ./")

    def kill_runner(self) -> bool:
        """The one that sends, or its child, the supervisor."""
        return self._kill(self._busy(), "pool.worker.runner")

    def kill_placer(self) -> bool:
        return self._kill(self._head, "pool.head.placer")

    def kill_head_daemon(self) -> bool:
        name = self._random.choice(["schedd", "collector", "negotiator", "shadow", "shared_port"])
        return self._kill(self._head, f"condor_{name}")

    def owner_returns(self) -> bool:
        if worker := self._busy():
            worker.cumulus("pool", "pause")
            self._later(worker, lambda: worker.cumulus("pool", "resume"), 3, 8)
        return bool(worker)

    def cut_worker_power(self) -> bool:
        return self._cut_power(self._busy())

    def cut_head_power(self) -> bool:
        return self._cut_power(self._head if self.is_head_well else None)

    def cut_worker_link(self) -> bool:
        return self._cut_link(self._busy())

    def cut_head_link(self) -> bool:
        return self._cut_link(self._head if self.is_head_well else None)

    def _cut_power(self, machine: Machine | None) -> bool:
        def reboot() -> None:
            assert machine is not None
            machine.boot()
            machine.cumulus("pool", "start")

        if machine:
            machine.cut_power()
            self._later(machine, reboot, 1, 6)
        return bool(machine)

    def _cut_link(self, machine: Machine | None) -> bool:
        """For less than the head's patience, or for more."""
        if machine:
            machine.set_link(False)
            self._later(machine, lambda: machine.set_link(True), 3, _LOST_SECONDS * 1.7)
        return bool(machine)

    def _later(self, machine: Machine, action: Callable[[], object], soonest: float, latest: float) -> None:
        self._repairs[machine] = time.monotonic() + self._random.uniform(soonest, latest), action

    def _busy(self) -> Machine | None:
        busy = [worker for worker in self._workers if worker not in self._repairs and worker.processes("python ./")]
        return self._random.choice(busy) if busy else None

    def _kill(self, machine: Machine | None, word: str) -> bool:
        if found := machine.processes(word) if machine else []:
            with suppress(psutil.Error):
                self._random.choice(found).kill()
                return True
        return False


class Chaos:
    def __init__(self, lab: Lab, seed: int) -> None:
        self._workers = [lab.worker(name, owner_idle_seconds=0) for name in ("ada", "bel", "cyd")]
        self._members = [lab.member(name) for name in ("kim", "lee")]
        for member in self._members:
            shutil.copytree(_SCRIPTS, member.project, dirs_exist_ok=True)
        self._plans, self._draws = random.Random(seed), random.Random(seed)
        self._faults = Faults(lab, self._workers, random.Random(seed))
        self._jobs: dict[str, tuple[Machine, tuple[str, int]]] = {}
        self._struck: Counter[str] = Counter()
        self._counts: Counter[str] = Counter(dict.fromkeys(_VIOLATIONS, 0))
        self._attempts = 0

    def run(self, jobs: int, faults: int) -> dict[str, Any]:
        mix = [*_KINDS, *self._plans.choices(list(_KINDS), [share for share, _ in _KINDS.values()], k=jobs)][:jobs]
        plans = [(kind, self._plans.randrange(2)) for kind in mix]
        first = self._members[0]
        calm = {plan: self._submit(first, *plan) for plan in sorted(set(plans)) if plan[0] != "buggy"}
        expected = {plan: self._result(first, str(job_id)) for plan, job_id in calm.items()}
        began = time.monotonic()
        self._storm(plans, faults)
        self._faults.repair(everything=True)
        for job_id, (member, plan) in self._jobs.items():
            self._counts[self._judge(member, job_id, expected.get(plan))] += 1
        listed = {job["job_id"] for member in self._members for job in member.json("jobs")}
        self._counts["doubled"] += len(listed - self._jobs.keys() - set(calm.values()))
        deadline = time.monotonic() + 60  # One that was cut off learns only now that it has been given up.
        while (
            left := [each for worker in self._workers for each in worker.processes("pool.worker.runner")]
        ) and time.monotonic() < deadline:
            time.sleep(1)
        self._counts["left_running"] = len(left) + sum(len(worker.processes("python ./")) for worker in self._workers)
        return {
            "jobs": Counter(mix),
            "attempts": self._attempts,
            "faults": {**self._struck, "all": self._struck.total()},
            "outcomes": self._counts,
            "seconds": round(time.monotonic() - began),
            "gpus": "simulated",
        }

    def _submit(self, member: Machine, kind: str, seed: int) -> str | None:
        """None if the head could not be reached. The job must then not turn up after all."""
        sizes = ["--vram-gb", self._plans.choice([10, 14]), "--priority", self._plans.choice([2, 5, 5, 8])]
        arguments = [seed, _BUG] if kind == "buggy" else [seed]
        answer = member.run("cumulus", "submit", _KINDS[kind][1], *sizes, "--", *arguments, expect=None)
        return None if answer.returncode else answer.stdout.strip()

    def _result(self, member: Machine, job_id: str) -> str:
        member.cumulus("wait", job_id, "--timeout", _PATIENCE_SECONDS)
        return Path(member.cumulus("results", job_id, "result.txt")).read_text()

    def _storm(self, plans: list[tuple[str, int]], faults: int) -> None:
        """Faults keep a little ahead of the jobs that have ended, so that the last one finds something to strike."""
        weights, last_progress, ended, looked_at = self._faults.weights, time.monotonic(), 0, 0.0
        while ended < len(plans) and time.monotonic() - last_progress < _PATIENCE_SECONDS:
            self._faults.repair()
            if self._faults.is_head_well and time.monotonic() - looked_at > 3:
                before, ended, looked_at = ended, self._count_ended(), time.monotonic()
                last_progress = time.monotonic() if ended > before else last_progress
            if self._faults.is_head_well and len(self._jobs) < min(len(plans), ended + _UNFINISHED_AT_ONCE):
                member, plan = self._plans.choice(self._members), plans[len(self._jobs)]
                if job_id := self._submit(member, *plan):
                    self._jobs[job_id] = member, plan
            if self._struck.total() < faults * min(1, (ended + 2) / len(plans) / 0.9):
                untried = [fault for fault in weights if fault.__name__ not in self._struck]
                fault = self._draws.choices(untried or list(weights), None if untried else list(weights.values()))[0]
                if fault():
                    self._struck[fault.__name__] += 1
            time.sleep(1)

    def _count_ended(self) -> int:
        jobs = [job for member in self._members for job in member.json("jobs")]
        gpus = [gpu for node in self._members[0].json("nodes") for gpu in node["gpus"]]
        self._counts["overbooked"] += any(gpu["reserved_bytes"] > gpu["memory_bytes"] for gpu in gpus)
        return sum(bool(job["ended_at"]) for job in jobs if job["job_id"] in self._jobs)

    def _judge(self, member: Machine, job_id: str, expected: str | None) -> str:
        job = member.json("status", job_id)
        self._attempts += job["attempt"]
        endings = [moment for moment in job["timeline"] if moment["status"] in ("succeeded", "failed", "cancelled")]
        if len(endings) > 1:
            outcome = "doubled"
        elif job["status"] == "succeeded":
            outcome = "same_result" if self._result(member, job_id) == expected else "wrong_result"
        elif job["status"] == "failed":
            is_true = _BUG in job["reason"] if expected is None else "times in a row" in job["reason"]
            outcome = ("failed_of_its_bug" if expected is None else "gave_up") if is_true else "wrong_cause"
        else:
            outcome = "lost"
        if outcome in _VIOLATIONS:
            print(outcome, member.cumulus("status", job_id), member.cumulus("logs", job_id)[-2000:], file=sys.stderr)
        return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=50)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if problem := obstacle():
        sys.exit(f"This {problem}.")
    with Lab.with_pool(pool_lost_seconds=_LOST_SECONDS, minimum_run_seconds=20) as lab:
        report = Chaos(lab, options.seed).run(options.jobs, options.faults)
    print(json.dumps(report, indent=2))
    sys.exit(any(report["outcomes"][name] for name in _VIOLATIONS))


if __name__ == "__main__":
    main()
