"""Lets the benchmark know, from outside the scheduler, if a rank ever runs twice at once."""

import fcntl
import os
from pathlib import Path

if "CHAOS_LEDGER" in os.environ:
    _name = Path(os.environ["CHAOS_LEDGER"], f"{os.environ['CUMULUS_JOB_ID']}-{os.environ.get('RANK', 0)}")
    try:
        fcntl.lockf(os.open(_name.with_suffix(".lock"), os.O_WRONLY | os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        _name.with_suffix(".doubled").touch()
