"""Whether time and memory grow faster than the work: each case runs at its usual size, and at ten times that.

python -m benchmarks.scale
"""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import time
from collections.abc import Callable

import psutil

from benchmarks.scratch import scratch_home, wait_for, write_script
from cumulus.storage.run_folder import RunFolder
from cumulus.tracking import mlflow_store
from cumulus.tracking.destination import Destination
from cumulus.tracking.events import EventLog
from cumulus.tracking.shipper import ship
from cumulus.units import MIB
from cumulus_scheduler.backends.local.control import DaemonControl
from cumulus_scheduler.backends.local.daemon import Daemon
from cumulus_scheduler.backends.local.queue import Queue
from cumulus_scheduler.client import CumulusClient

_ARRAYS = 20
_METRICS_PER_STEP = 5


def timed(name: str, action: Callable[[], object]) -> dict[str, float]:
    """A busy disk or machine stretches the time that passes, and leaves the CPU time nearly as it is."""
    began, cpu = time.perf_counter(), time.process_time()
    action()
    return {f"{name}_s": time.perf_counter() - began, f"{name}_cpu_s": time.process_time() - cpu}


def queued_jobs(count: int) -> dict[str, float]:
    """Eight full GPUs, and `count` jobs of twenty sizes waiting for them."""
    os.environ["CUMULUS_AUTO_SYNC"] = "0"
    with scratch_home(f"simulated_gpus = {[80] * 8}") as home:
        client, script = CumulusClient(), write_script(home, "sleep.py", "import time; time.sleep(3600)")
        blocker = client.submit(script, gpu_count=8, launch_ranks=False, priority=10).job_id
        wait_for(lambda: client.get_status(blocker) == "running")
        options = [{"array": count // _ARRAYS, "vram_gb": 2 + 3 * n, "priority": 1 + n % 9} for n in range(_ARRAYS)]
        figures = timed("submit", lambda: [client.submit(script, **array) for array in options])  # type: ignore[arg-type]
        figures |= timed("list", client.list_jobs)
        DaemonControl(home).stop()
        with Queue(home) as queue:
            daemon = Daemon(home, queue)
            figures |= timed("first_pass", daemon.run_pass)
            passes = [timed("pass", daemon.run_pass) for _ in range(9)]
            figures |= {name: statistics.median(each[name] for each in passes) for name in passes[0]}
            figures["slowest_pass_cpu_s"] = max(each["pass_cpu_s"] for each in passes)
    return figures


def metric_points(count: int) -> dict[str, float]:
    """Logged by one run, and shipped to MLflow's SQLite store."""
    with scratch_home("") as home:
        mlflow_store.open_client(home, None)
        folder = RunFolder(home.runs / "long")
        Destination.from_environment({}, name="long").save_once(folder)
        log, steps = EventLog(folder), range(count // _METRICS_PER_STEP)
        values = {f"metric_{number}": 0.5 for number in range(_METRICS_PER_STEP)}

        def train() -> None:
            for step in steps:
                log.metrics(values, step)

        figures = timed("log", train)
        written = psutil.Process().io_counters().write_chars
        figures |= timed("ship", lambda: ship(home, folder))
        return {**figures, "ship_written_mib": (psutil.Process().io_counters().write_chars - written) / MIB}


CASES = {"jobs": (queued_jobs, 10_000), "metrics": (metric_points, 100_000)}


def measure(case: str, count: int) -> dict[str, float]:
    figures = CASES[case][0](count)
    return {**figures, "peak_memory_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--fraction", type=float, default=1, help="of the usual sizes")
    options = parser.parse_args()
    report = {}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for case in options.case or CASES:
            count = round(CASES[case][1] * options.fraction)
            usual, tenfold = (pool.apply(measure, (case, size)) for size in (count, 10 * count))
            report[case] = {
                name: {
                    count: round(value, 3),
                    10 * count: round(tenfold[name], 3),
                    "ratio": round(tenfold[name] / value, 1),
                }
                for name, value in usual.items()
            }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
