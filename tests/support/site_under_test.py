"""A real Slurm cluster from slurm-cluster.sh, and what its admin can do to it."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from waiting import until

SCRIPT = Path(__file__).with_name("slurm-cluster.sh")
PACKAGES = {"slurmctld": "slurmctld", "slurmd": "slurmd", "sbatch": "slurm-client", "munged": "munge", "ip": "iproute2"}
ACCOUNTING = {"slurmdbd": "slurmdbd", "mariadbd": "mariadb-server"}


class Site:
    """n1 and n2 have two 24 GiB GPUs of 24 shards each, and n3 one of 80 GiB. Partition `high` preempts `low`."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": f"{folder}/bin:{os.environ['PATH']}"}

    @classmethod
    @contextmanager
    def started(cls, accounting=False):
        needed = {**PACKAGES, **(ACCOUNTING if accounting else {})}
        if not all(shutil.which(program, path=f"{os.defpath}:/usr/sbin") for program in needed):
            pytest.skip(f"needs Slurm: apt-get install --no-install-recommends {' '.join(needed.values())}")
        if os.geteuid():
            pytest.skip("needs root, to keep Slurm in a network namespace")
        # Not under pytest's folder: munge wants a short path that everyone can read.
        with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
            site = cls(Path(folder))
            try:
                site._script("up", *["accounting"] * accounting)
                yield site
            finally:
                site._script("down")

    def run(self, command, *arguments, **options):
        argv = [self.folder / "bin" / command, *map(str, arguments)]
        result = subprocess.run(argv, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def queue(self, columns="%i", states="PD,R,CG"):
        return self.run("squeue", "--noheader", "--array", f"--states={states}", f"--format={columns}").splitlines()

    def show(self, slurm_id, column):
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={slurm_id}", f"--Format={column}:")

    def excluded(self, slurm_id):
        return self.run("squeue", "--noheader", f"--jobs={slurm_id}", "--format=%x")

    def calls(self):
        """Those made from outside the cluster, each as the command and its first argument."""
        return (self.folder / "log/calls").read_text().splitlines()

    def block(self, *options):
        """Start somebody else's job."""
        slurm_id = self.run("sbatch", "--parsable", "--mem=100", "--output=/dev/null", *options, "--wrap=sleep 999")
        until(lambda: self.show(slurm_id, "State") == "RUNNING", "the other job to start")
        return slurm_id

    def set_state(self, nodes, state):
        self.run("scontrol", "update", f"NodeName={nodes}", f"State={state}", "Reason=test")

    def daemon(self, name):
        return psutil.Process(int((self.folder / "run" / f"{name}.pid").read_text()))

    @contextmanager
    def without(self, name, *restart_options):
        """A slurmd dies at once, and the controller shuts down in good order."""
        daemon = self.daemon(name)
        daemon.terminate() if name == "slurmctld" else daemon.kill()
        until(lambda: _is_gone(daemon), f"{name} to end")
        settings = self.folder / "slurm.conf"
        usual = settings.read_text()
        if name == "slurmctld":  # Or every command tries for ten seconds.
            settings.write_text(f"{usual}MessageTimeout=2\n")
        try:
            yield
        finally:
            settings.write_text(usual)
            self._script("start", name, *restart_options)

    def clear(self):
        """Leave it as the next test expects it."""
        for line in self.run("sinfo", "--noheader", "--Node", "--partition=low", "--format=%N %T").splitlines():
            if line.split()[1].startswith(("drain", "down")):
                with suppress(AssertionError):  # It may have come back by itself.
                    self.set_state(line.split()[0], "RESUME")
        until(self._cancel_all, "an idle cluster")

    def _cancel_all(self):
        if self.queue():
            self.run("scancel", f"--user={os.getuid()}")
            return False
        return self.run("sinfo", "--noheader", "--partition=low", "--format=%D %T") == "3 idle"

    def _script(self, action, *arguments):
        # With a test's CUMULUS_HOME, the daemons would pass for that test's own processes.
        environment = {"PATH": os.defpath}
        subprocess.run([SCRIPT, action, self.folder, *arguments], check=True, stdin=subprocess.DEVNULL, env=environment)


def _is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True
