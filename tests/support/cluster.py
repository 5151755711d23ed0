"""A throw-away scheduler on simulated GPUs. The `cluster` fixture makes one."""

import json
import os
import subprocess
import sys
import textwrap
from contextlib import suppress

import psutil

from cumulus import CumulusClient
from cumulus_scheduler.backends.local.control import DaemonControl
from cumulus_scheduler.jobs.attempts import AttemptFiles
from waiting import until

OCCUPANT = """
    import os, pathlib, sys, time
    print("started", os.getpid(), flush=True)
    while not pathlib.Path(sys.argv[1]).exists():
        time.sleep(0.05)
"""


class Cluster:
    def __init__(self, home, folder):
        self.home, self.folder = home, folder
        self.daemon = DaemonControl(home)
        self._gates = {}
        folder.mkdir()
        self.configure()

    def configure(self, **settings):
        """Write config.toml. Unless told otherwise there is one GPU of 24 GiB."""
        settings = {"simulated_gpus": [24], "minimum_run_seconds": 0, **settings}
        self.home.create().settings.write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items()))
        self.client = CumulusClient(home=self.home.root)

    def script(self, source, name="train.py"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return path

    def submit(self, source, **options):
        return self.client.submit(self.script(source), **options).job_id

    def run(self, source, expect="succeeded", **options):
        job_id = self.submit(source, **options)
        self.finish(job_id, expect)
        return job_id

    def finish(self, job_id, expect="succeeded", timeout=240):
        status = self.client.wait_for_completion(job_id, timeout)
        assert status == expect, self.describe(job_id)

    def occupy(self, wait=True, **options):
        """Submit a job that runs until `dismiss`."""
        gate = self.folder / f"gate-{len(self._gates)}"
        job_id = self.submit(OCCUPANT, args=[str(gate)], **options)
        self._gates[job_id] = gate
        if wait:
            self.wait_for_output(job_id, "started")
        return job_id

    def open_gate(self, job_id):
        self._gates[job_id].touch()

    def dismiss(self, *job_ids):
        for job_id in job_ids:
            self.open_gate(job_id)
        for job_id in job_ids:
            self.finish(job_id)

    def output(self, job_id):
        log = self.client.folder(job_id).log()
        return log.read_text() if log.exists() else ""

    def wait_for_output(self, job_id, text, count=1):
        self.wait_until(job_id, lambda job: self.output(job_id).count(text) >= count)

    def wait_until(self, job_id, condition):
        """The job's report, once `condition` holds for it."""

        def look():
            job = self.client.get_job(job_id)
            holds = condition(job)
            assert holds or not job.status.is_final, self.describe(job_id)
            return holds and job

        return until(look, lambda: self.describe(job_id), timeout=180)

    def supervisor(self, job_id):
        files = AttemptFiles(self.client.folder(job_id), self.client.get_job(job_id).attempt)
        return psutil.Process(until(files.supervisor_pid))

    def describe(self, job_id):
        logs = [self.daemon.log, *self.home.jobs.glob(f"{job_id}*/**/*.log")]
        texts = [f"--- {log}\n{log.read_text(errors='replace')[-3000:]}" for log in logs if log.exists()]
        return "\n".join([*map(str, self.client.list_jobs(job_id)), *texts])

    def start_command(self, *arguments):
        argv = [sys.executable, "-m", "cumulus_scheduler", *map(str, arguments)]
        environment = {**os.environ, "CUMULUS_HOME": str(self.home.root), "COLUMNS": "200"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(argv, text=True, cwd=self.folder, env=environment, **pipes)

    def command(self, *arguments, expect=0):
        """Run `cumulus` as a user does."""
        process = self.start_command(*arguments)
        stdout, stderr = process.communicate()
        result = subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
        assert result.returncode == expect, result.stdout + result.stderr
        assert "Traceback" not in result.stderr
        return result

    def json(self, *arguments, expect=0):
        return json.loads(self.command(*arguments, "--json", expect=expect).stdout)

    def processes(self, job_id=None):
        """Those that this home's scheduler started, however indirectly, or those of one job."""
        marks = {"CUMULUS_HOME": str(self.home.root), **({"CUMULUS_JOB_ID": job_id} if job_id else {})}
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if marks.items() <= process.environ().items() and _is_ours(process):
                    found.append(process)
        return found

    def kill_everything(self):
        """As a power cut does: all are frozen first, so that none sees another die."""
        while processes := self.processes():
            for action in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with suppress(psutil.Error):
                        action(process)

    def close(self):
        self.kill_everything()


def _is_ours(process):
    # The warm fork server has the variables of whichever test first needed it.
    return process.pid != os.getpid() and "multiprocessing" not in " ".join(process.cmdline()[:4])
