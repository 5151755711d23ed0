"""Runs mixed jobs on simulated GPUs under a hail of faults, and checks each against an undisturbed run.

    python -m benchmarks.chaos --jobs 200 --faults 500 --seed 1

The seed fixes the jobs and the draws of faults, and the machine's timing decides what each one strikes. The disk that
gets filled is a tmpfs in a mount namespace of the benchmark's own. The jobs that run out of memory do so
on the stand-in GPU, with the CUDA build of PyTorch that CUDA_PYTHON names. The exit status is 1 if anything went wrong.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.chaos_faults import Faults, MlflowServer, settings
from benchmarks.scratch import processes_of, scratch_home, wait_for
from cumulus.tracking import mlflow_store
from cumulus.tracking.shipper import ship
from cumulus_scheduler.client import CumulusClient
from cumulus_scheduler.jobs.attempts import read_exits

_SCRIPTS = Path(__file__).with_name("chaos_jobs")
_BUG = "this script has a bug"
_UNFINISHED_AT_ONCE = 10
_PATIENCE_SECONDS = 900
# For each kind of job: its share of the mix, its script, and its number of ranks.
_KINDS = {
    "plain": (20, "plain.py", 1),
    "buggy": (5, "plain.py", 1),
    "loop": (45, "loop.py", 1),
    "loop on two ranks": (22, "loop.py", 2),
    "Lightning": (5, "fit.py", 1),
    "Lightning on two ranks": (3, "fit.py", 2),
    "transformers": (3, "trainer.py", 1),
    "shell line": (15, "loop.py", 1),
    "out of memory": (3, "hungry.py", 1),
}
_VIOLATIONS = ("wrong_result", "wrong_cause", "lost", "doubled", "left_running", "overbooked", "wrong_in_mlflow")


class Chaos:
    def __init__(self, server: MlflowServer, ledger: Path, seed: int) -> None:
        self._client, self._server, self._ledger = CumulusClient(), server, ledger
        self._plans, self._draws = random.Random(seed), random.Random(seed)
        self._faults = Faults(self._client, server, random.Random(seed))
        self._jobs: dict[str, tuple[str, int]] = {}
        self._struck: Counter[str] = Counter()
        self._counts: Counter[str] = Counter(dict.fromkeys(_VIOLATIONS, 0))

    def run(self, jobs: int, faults: int, kinds: list[str]) -> dict[str, Any]:
        mix = [*kinds, *self._plans.choices(kinds, [_KINDS[kind][0] for kind in kinds], k=jobs)][:jobs]
        plans = [(kind, self._plans.randrange(2)) for kind in mix]
        expected = {plan: self._undisturbed_result(*plan) for plan in sorted(set(plans)) if plan[0] != "buggy"}
        wait_for(self._server.answers, _PATIENCE_SECONDS)
        began = time.monotonic()
        self._storm(plans, faults)
        self._faults.repair(everything=True)
        for job_id, plan in self._jobs.items():
            self._counts[self._judge(job_id, expected.get(plan))] += 1
        self._counts["doubled"] = len(list(self._ledger.glob("*.doubled")))
        self._counts["left_running"] = len(processes_of(self._client.home, INSIDE_CUMULUS_JOB="1"))
        self._counts["wrong_in_mlflow"] = self._count_wrong_runs()
        return {
            "jobs": Counter(kind for kind, _ in self._jobs.values()),
            "requeued for memory": sum(map(self._times_out_of_memory, self._jobs)),
            "attempts": sum(self._client.get_job(job_id).attempt for job_id in self._jobs),
            "faults": {**self._struck, "all": self._struck.total()},
            "outcomes": self._counts,
            "seconds": round(time.monotonic() - began),
            "gpus": "simulated",
        }

    def _times_out_of_memory(self, job_id: str) -> int:
        exits = read_exits(self._client.folder(job_id), self._client.get_job(job_id).attempt)
        return sum(exit.kind == "oom" for exit in exits)

    def _submit(self, kind: str, seed: int) -> str:
        _, script, ranks = _KINDS[kind]
        is_line = kind == "shell line"
        return self._client.submit(
            None if is_line else _SCRIPTS / script,
            command=f'echo begins && python {script} "$@" | cat' if is_line else [],
            project=_SCRIPTS,
            cwd=_SCRIPTS,
            name=kind,
            args=[str(seed), _BUG] if kind == "buggy" else [str(seed)],
            env={"CHAOS_LEDGER": str(self._ledger)},
            gpu_count=ranks,
            vram_gb=self._plans.choice([6, 10] if kind == "out of memory" else [6, 10, 14]),
            priority=self._plans.choice([2, 5, 5, 8]),
        ).job_id

    def _undisturbed_result(self, kind: str, seed: int) -> str:
        job_id = self._submit(kind, seed)
        self._client.wait_for_completion(job_id, _PATIENCE_SECONDS)
        return self._client.get_results(job_id, file="result.txt").read_text()

    def _storm(self, plans: list[tuple[str, int]], faults: int) -> None:
        """Faults keep a little ahead of the jobs that have ended. The jobs come round again until all have struck."""
        weights, last_progress = self._faults.weights, time.monotonic()
        while time.monotonic() - last_progress < _PATIENCE_SECONDS:
            unfinished = len(self._client.list_jobs(ended_since=time.time()))
            needs_more = len(self._jobs) < len(plans) or self._struck.total() < faults
            if needs_more and unfinished < _UNFINISHED_AT_ONCE:
                plan, last_progress = plans[len(self._jobs) % len(plans)], time.monotonic()
                self._jobs[self._submit(*plan)] = plan
                continue
            if not unfinished:
                return
            due = faults * min(1, (len(self._jobs) - unfinished / 2) / len(plans) / 0.8)
            untried = [fault for fault in weights if fault.__name__ not in self._struck]
            if self._struck.total() < due or (untried and unfinished):
                fault = self._draws.choices(list(weights), list(weights.values()))[0]
                if untried and self._struck.total() >= due:
                    fault = self._draws.choice(untried)
                if fault():
                    self._struck[fault.__name__] += 1
            self._faults.repair()
            gpus = self._client.list_nodes()[0].gpus
            self._counts["overbooked"] += any(gpu.reserved_bytes > (gpu.memory_bytes or 0) for gpu in gpus)
            time.sleep(0.2)

    def _judge(self, job_id: str, expected: str | None) -> str:
        job = self._client.get_job(job_id)
        if job.status == "succeeded":
            result = self._client.get_results(job_id).files.get("result.txt")
            outcome = "same_result" if result and result.read_text() == expected else "wrong_result"
            if self._jobs[job_id][0] == "out of memory" and not self._times_out_of_memory(job_id):
                outcome = "wrong_cause"
        elif job.status == "failed":
            is_true = _BUG in job.reason if expected is None else "times in a row" in job.reason
            outcome = ("failed_of_its_bug" if expected is None else "gave_up") if is_true else "wrong_cause"
        else:
            outcome = "lost"
        if outcome in _VIOLATIONS:
            print(f"{outcome}: {job}\n{self._client.get_results(job_id).output[-2000:]}", file=sys.stderr)
        return outcome

    def _count_wrong_runs(self) -> int:
        """After what `cumulus sync` does, each job must be exactly one run, with its status."""
        wait_for(self._server.answers, _PATIENCE_SECONDS)
        home = self._client.home
        for job_id in self._jobs:
            ship(home, self._client.folder(job_id))
        mlflow = mlflow_store.open_client(home, self._server.uri)
        runs = mlflow.search_runs([found.experiment_id for found in mlflow.search_experiments()], max_results=50_000)
        seen = Counter((run.data.tags["cumulus.run_id"], run.info.status) for run in runs)
        copies = Counter(run.data.tags["cumulus.run_id"] for run in runs)
        names = {"succeeded": "FINISHED", "failed": "FAILED"}
        return sum(
            not seen[job_id, names.get(self._client.get_status(job_id))] == copies[job_id] == 1 for job_id in self._jobs
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=200, help="more are added if the faults need them")
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--kind", action="append", choices=_KINDS, help="only these kinds of job")
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if "out of memory" in (options.kind or _KINDS) and "CUDA_PYTHON" not in os.environ:
        parser.error("set CUDA_PYTHON, as to the .venv-cuda/bin/python that `make test-cuda` makes, or choose kinds")
    if not options.in_namespace:
        again = [sys.executable, "-m", "benchmarks.chaos", "--in-namespace", *sys.argv[1:]]
        os.execvp("unshare", ["unshare", "--user", "--map-root-user", "--mount", *again])
    with tempfile.TemporaryDirectory(prefix="cumulus-chaos-") as outside:
        server = MlflowServer(Path(outside, "mlflow"))
        server.start()
        os.environ.update(MLFLOW_TRACKING_URI=server.uri, CUMULUS_AUTO_SYNC="1")
        try:
            with scratch_home("") as home:
                size = f"size={64 + 4 * max(options.jobs, options.faults // 2)}m,mode=700"
                subprocess.run(["mount", "-t", "tmpfs", "-o", size, "chaos", home.root], check=True)
                try:
                    home.settings.write_text(settings())
                    chaos = Chaos(server, Path(outside), options.seed)
                    report = chaos.run(options.jobs, options.faults, options.kind or list(_KINDS))
                finally:
                    subprocess.run(["umount", "--lazy", home.root], check=True)
        finally:
            server.kill()
    print(json.dumps(report, indent=2))
    sys.exit(any(report["outcomes"][name] for name in _VIOLATIONS))


if __name__ == "__main__":
    main()
