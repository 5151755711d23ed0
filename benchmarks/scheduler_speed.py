"""How quickly the scheduler reacts, and what it costs while it has nothing to do. GPUs are simulated.

python -m benchmarks.scheduler_speed
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks.scratch import scratch_home, wait_for, write_script
from cumulus.units import MIB
from cumulus_scheduler.backends.local.control import DaemonControl
from cumulus_scheduler.client import CumulusClient

_STAMP = "import sys, time; now = time.time(); print(now, file=open(sys.argv[1], 'w'))"
_VICTIM = """
    import signal, sys, time
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    open(sys.argv[1] + ".ready", "w")
    signal.sigwait([signal.SIGTERM])
    now = time.time()
    print(now, file=open(sys.argv[1], "w"))
"""


def seconds_until_stamp(stamp: Path, act: Callable[[], object]) -> float:
    stamp.unlink(missing_ok=True)
    began = time.time()
    act()
    return float(wait_for(lambda: (stamp.exists() and stamp.read_text()) or None)) - began


def reaction_times(client: CumulusClient, repeats: int) -> dict[str, float]:
    script, victim = write_script(client.home, "stamp.py", _STAMP), write_script(client.home, "victim.py", _VICTIM)
    stamp, other = script.with_name("stamp"), script.with_name("other")
    command = [sys.executable, "-m", "cumulus_scheduler", "submit", str(script), "--", str(stamp)]
    starts: dict[str, Callable[[], object]] = {
        "python_start_s": lambda: subprocess.run([sys.executable, script, stamp], check=True),
        "submit_to_start_s": lambda: client.submit(script, args=[str(stamp)]),
        "command_to_start_s": lambda: subprocess.run(command, check=True, capture_output=True),
    }

    def end_all() -> None:
        for job in client.list_jobs(ended_since=time.time()):
            client.cancel(job.job_id)

    samples: dict[str, list[float]] = {name: [] for name in (*starts, "submit_to_signal_s")}
    for _ in range(repeats + 1):
        for name, act in starts.items():
            samples[name].append(seconds_until_stamp(stamp, act))
            end_all()
        ready = stamp.with_suffix(".ready")
        ready.unlink(missing_ok=True)
        client.submit(victim, args=[str(stamp)], priority=1)
        wait_for(ready.exists)
        seconds = seconds_until_stamp(stamp, lambda: client.submit(script, args=[str(other)], priority=9))
        samples["submit_to_signal_s"].append(seconds)
        end_all()
    # The first round warms the daemon.
    return {name: statistics.median(values[1:]) for name, values in samples.items()}


def idle_cost(client: CumulusClient, seconds: float, prefix: str) -> dict[str, float]:
    daemon = psutil.Process(DaemonControl(client.home).start())
    time.sleep(1)
    percent = daemon.cpu_percent(interval=seconds)
    return {f"{prefix}_cpu_percent": percent, f"{prefix}_memory_mib": daemon.memory_info().rss / MIB}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--idle-seconds", type=float, default=20)
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    with scratch_home("simulated_gpus = [24]") as home:
        client = CumulusClient()
        figures = reaction_times(client, options.repeats)
        figures |= idle_cost(client, options.idle_seconds, "idle")
        client.submit(write_script(home, "sleep.py", "import time; time.sleep(3600)"))
        figures |= idle_cost(client, options.idle_seconds, "one_job_running")
    figures["submit_to_start_over_python_start"] = figures["submit_to_start_s"] / figures["python_start_s"]
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}, indent=2))


if __name__ == "__main__":
    main()
