"""The supervisor's process on one machine: `python -m ... JOB_ID ATTEMPT RESERVATION_DESCRIPTOR`."""

import os
import sys

from cumulus.home import Home
from cumulus.tracking import outbox
from cumulus_scheduler.backends.local.control import DaemonControl
from cumulus_scheduler.backends.local.reservations import sign
from cumulus_scheduler.jobs import JobFolder
from cumulus_scheduler.supervision.records import AttemptFiles
from cumulus_scheduler.supervision.supervisor import Supervisor


def main(job_id: str, attempt: str, reservation: str) -> None:
    home = Home.locate()
    folder = JobFolder.of(home, job_id)
    launch = AttemptFiles(folder, int(attempt)).launch()
    assert launch is not None
    sign(int(reservation))
    outbox.follow(home, folder, start=False)
    Supervisor(folder, launch).run()
    os.close(int(reservation))
    DaemonControl(home).wake()


if __name__ == "__main__":
    main(*sys.argv[1:])
