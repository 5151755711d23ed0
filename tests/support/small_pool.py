"""A head and one worker with real HTCondor daemons, on loopback and as the user who runs the tests."""

import itertools
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from cluster import Cluster
from cumulus import CumulusClient
from cumulus.storage.home import Home
from cumulus_scheduler.backends.pool import membership
from cumulus_scheduler.backends.pool.daemons import Daemons
from cumulus_scheduler.backends.pool.head.roll import Roll
from cumulus_scheduler.backends.pool.roles import Role
from cumulus_scheduler.backends.pool.worker.site import leaving_mark, pause_mark
from cumulus_scheduler.supervision.commands import free_port


class Member(Cluster):
    def __init__(self, pool, name, home, folder):
        self.pool, self.name = pool, name
        membership.join_as_member(home, Roll(pool.head).invite(name, "member"))
        super().__init__(home, folder)

    def configure(self, **settings):
        self.client = CumulusClient(home=self.home.root)

    def describe(self, job_id):
        for job in self.client.list_jobs(job_id):
            self.client.folder(job.job_id)
        logs = [self.pool.head.logs / "placer.log", *self.pool.folder.glob("*/pool/worker/log/[ro]*.log")]
        return "\n".join([super().describe(job_id), *(log.read_text()[-800:] for log in logs)])


class SmallPool:
    def __init__(self, folder):
        self.folder, self._numbers = folder, itertools.count()
        self.head, self.worker = Role(Home(folder / "head"), "head"), Role(Home(folder / "desk"), "worker")

    @classmethod
    @contextmanager
    def started(cls, folder):
        if not shutil.which("condor_version"):
            pytest.skip("needs HTCondor on the PATH")
        pool = cls(folder)
        try:
            pool.head.home.create().settings.write_text("minimum_run_seconds = 0\n")
            pool.command(pool.head, "create", "--address", f"127.0.0.1:{free_port()}")
            pool.worker.home.create().settings.write_text("simulated_gpus = [24]\n")
            pool.command(pool.worker, "join", "--allow-keys", pool.command(pool.head, "invite", "desk", "--worker"))
            yield pool
        finally:
            for role in (pool.worker, pool.head):
                Daemons(role).stop()

    def command(self, role, *words, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("CUMULUS_")}
        argv = [sys.executable, "-m", "cumulus_scheduler", "pool", *words]
        environment |= {"CUMULUS_HOME": str(role.home.root), **variables}
        result = subprocess.run(argv, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    @contextmanager
    def further_worker(self, name, settings, **variables):
        worker = Role(Home(self.folder / name), "worker")
        worker.home.create().settings.write_text(settings)
        invitation = self.command(self.head, "invite", name, "--worker")
        self.command(worker, "join", "--allow-keys", invitation, **variables)
        try:
            yield worker
        finally:
            self.command(worker, "leave")

    @contextmanager
    def member(self, home, folder):
        """Under a new name, and with no job left over afterwards."""
        user = Member(self, f"user{next(self._numbers)}", home, folder)
        try:
            yield user
        finally:
            if user.name in Roll(self.head).current("member"):
                unfinished = [job.job_id for job in user.client.list_jobs(lost_work=False) if not job.status.is_final]
                for job_id in unfinished:
                    user.client.cancel(job_id)
            user.close()
            if pause_mark(self.worker).exists():
                self.command(self.worker, "resume")
            if leaving_mark(self.worker).exists():
                self.command(self.worker, "start")
