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

_QUIET_SECONDS = 0.5
"""Between submissions, so that none competes with what the one before it set going."""
_HINTS = ("--model-architecture", "base_model=gpt2", "--training-config", "batch_size=8")
_STAMP = "import sys, time; now = time.time(); print(now, file=open(sys.argv[1], 'w'))"
_SUPERVISOR = "cumulus_scheduler.backends.local.supervise"
_VICTIM = """
    import signal, sys, time
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    open(sys.argv[1] + ".ready", "w")
    signal.sigwait([signal.SIGTERM])
    now = time.time()
    print(now, file=open(sys.argv[1], "w"))
"""


def command(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "cumulus_scheduler", *arguments], check=True, capture_output=True)


def seconds_until_stamp(stamp: Path, act: Callable[[], object]) -> float:
    stamp.unlink(missing_ok=True)
    time.sleep(_QUIET_SECONDS)
    began = time.time()
    act()
    return float(wait_for(lambda: (stamp.exists() and stamp.read_text()) or None)) - began


def reaction_times(client: CumulusClient, repeats: int) -> dict[str, float]:
    script, victim = write_script(client.home, "stamp.py", _STAMP), write_script(client.home, "victim.py", _VICTIM)
    stamp, other = script.with_name("stamp"), script.with_name("other")
    starts: dict[str, Callable[[], object]] = {
        "python_start_s": lambda: subprocess.run([sys.executable, script, stamp], check=True),
        "submit_to_start_s": lambda: client.submit(script, args=[str(stamp)]),
        "command_to_start_s": lambda: command("submit", script, "--", stamp),
        "command_with_hints_to_start_s": lambda: command("submit", script, *_HINTS, "--", stamp),
    }
    evictions: dict[str, Callable[[], object]] = {
        "submit_to_signal_s": lambda: client.submit(script, args=[str(other)], priority=9),
        "command_to_signal_s": lambda: command("submit", script, "--priority", "9", "--", other),
    }

    def end_all() -> None:
        for job in client.list_jobs(ended_since=time.time()):
            client.cancel(job.job_id)

    samples: dict[str, list[float]] = {name: [] for name in (*starts, *evictions, "help_s")}
    for _ in range(repeats + 1):
        for name, act in starts.items():
            samples[name].append(seconds_until_stamp(stamp, act))
            end_all()
        for name, act in evictions.items():
            ready = stamp.with_suffix(".ready")
            ready.unlink(missing_ok=True)
            client.submit(victim, args=[str(stamp)], priority=1)
            wait_for(ready.exists)
            samples[name].append(seconds_until_stamp(stamp, act))
            end_all()
        began = time.time()
        command("--help")
        samples["help_s"].append(time.time() - began)
    # The first round warms the daemon.
    return {name: statistics.median(values[1:]) for name, values in samples.items()}


def idle_cost(client: CumulusClient, seconds: float, prefix: str) -> dict[str, float]:
    """Of the daemon, with the supervisor that it keeps ready."""
    daemon = psutil.Process(DaemonControl(client.home).start())
    time.sleep(1)
    percent = daemon.cpu_percent(interval=seconds)
    idle = [child for child in daemon.children() if _SUPERVISOR in child.cmdline() and not child.children()]
    memory = sum(process.memory_info().rss for process in (daemon, *idle))
    return {f"{prefix}_cpu_percent": percent, f"{prefix}_memory_mib": memory / MIB}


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
