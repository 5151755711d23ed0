"""The supervisor's process on one machine: `python -m ... DESCRIPTOR`, where it is told its attempt."""

import os
import sys

from cumulus.storage.home import Home
from cumulus.tracking import outbox
from cumulus_scheduler.backends.local.control import DaemonControl
from cumulus_scheduler.backends.local.reservations import sign
from cumulus_scheduler.backends.local.standby import await_order
from cumulus_scheduler.jobs.attempts import AttemptFiles
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.supervision.supervisor import Supervisor


def main(job_id: str, attempt: int, reservation: int) -> None:
    home = Home.locate()
    folder = JobFolder.of(home, job_id)
    files = AttemptFiles(folder, attempt)
    with files.supervisor_log.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    launch = files.launch()
    assert launch is not None
    sign(reservation)
    outbox.follow(home, folder, start=False)
    Supervisor(folder, launch).run()
    os.close(reservation)
    DaemonControl(home).wake()


if __name__ == "__main__" and (order := await_order(int(sys.argv[1]))):
    main(*order)
