"""A user of a throw-away Slurm cluster. The `login` fixture makes one."""

import os
from contextlib import contextmanager

from cluster import Cluster
from cumulus_scheduler.backends.slurm.ledger import Ledger
from waiting import until

COUNTER = """
    import os, pathlib, sys, time
    from cumulus import CumulusJob

    with CumulusJob(save_every_seconds=0.2) as job:
        count = job.checkpoint.get("count", 0)
        print("from", count, "on", os.environ["SLURMD_NODENAME"], flush=True)
        for lap in range(10**9):
            count += 1
            job.state = {"count": count}
            if lap == 0:
                print("counting", flush=True)
            if pathlib.Path(sys.argv[1]).exists():
                break
            time.sleep(0.05)
"""


class LoginNode(Cluster):
    """A user of the site."""

    def __init__(self, home, folder, site):
        self.site = site
        super().__init__(home, folder)

    def configure(self, tables="", **settings):
        super().configure(**{"backend": "slurm", "simulated_gpus": [], "slurm_poll_seconds": 0.3, **settings})
        with self.home.settings.open("a") as stream:
            stream.write(tables)
        self.client = type(self.client)(home=self.home.root)

    def count(self, wait=True, **options):
        """Submit a job that saves a growing number until `dismiss`."""
        gate = self.folder / f"gate-{len(self._gates)}"
        job_id = self.submit(COUNTER, args=[str(gate)], **options)
        self._gates[job_id] = gate
        if wait:
            self.wait_for_output(job_id, "counting")
        return job_id

    def starts(self, job_id):
        """The number that each attempt of `count` began with, and its node."""
        lines = [line.split() for line in self.output(job_id).splitlines() if line.startswith("from ")]
        return [(int(words[1]), words[3]) for words in lines]

    def entry(self, job_id):
        """The job's state, without the catching up that the client does."""
        return Ledger(self.client.folder(job_id)).read()

    def slurm_id(self, job_id):
        return self.entry(job_id).slurm_id

    def unattended(self, job_id, condition):
        """Wait as a user who has logged out does."""
        until(lambda: condition(self.entry(job_id)), lambda: self.describe(job_id), timeout=180)

    def unattended_output(self, job_id, text, count=1):
        self.unattended(job_id, lambda entry: entry.ended_at or self.output(job_id).count(text) >= count)
        assert self.output(job_id).count(text) >= count, self.describe(job_id)


@contextmanager
def logged_in(site, home, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
        monkeypatch.delenv(name)
    for name, value in site.environment.items():
        monkeypatch.setenv(name, value)
    login = LoginNode(home, tmp_path / "project", site)
    yield login
    login.close()
