"""Jobs that come after others."""

import time

from cumulus.storage.home import Home
from cumulus_scheduler.backends.local.queue import Queue, state_of
from cumulus_scheduler.backends.local.stops import record_ending
from cumulus_scheduler.jobs import lifecycle


def follow_up(home: Home, queue: Queue) -> None:
    """Let those go whose predecessors have succeeded, and cancel those of which one has not."""
    if not queue.awaited():
        return
    with queue.transaction():
        before, still = queue.awaited(), {}
        for follower, job_ids in before.items():
            statuses = {job_id: found["status"] if (found := queue.row(job_id)) else None for job_id in job_ids}
            for row in queue.pending_rows(follower):
                if (transition := lifecycle.after_others(state_of(row), statuses, time.time())) is None:
                    break
                if transition.state != state_of(row):
                    queue.store(row["job_id"], transition.state)
                if transition.state.ended_at:
                    record_ending(home, row["job_id"], transition, strict=True)
                else:
                    still[follower] = [job_id for job_id in job_ids if statuses[job_id] != "succeeded"]
        if still != before:
            queue.set_awaited(still)
