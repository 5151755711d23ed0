"""The SQLite queue. Clients and the daemon write it directly, so a submission needs no daemon to be safe."""

import json
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields
from functools import lru_cache
from typing import Any

from cumulus.errors import CumulusError
from cumulus.storage.files import check_format
from cumulus.storage.home import Home
from cumulus.storage.locks import ProcessLock
from cumulus_scheduler.jobs.job import Job, as_dict, request_from_dict
from cumulus_scheduler.jobs.lifecycle import JobState
from cumulus_scheduler.jobs.reports import JobReport, JobStatus
from cumulus_scheduler.jobs.spare import NoRoomError, is_lack_of_room
from cumulus_scheduler.placement.records import REMEMBERED, Request, Running, Share, Waiting

FORMAT_VERSION = 1
_IDS_IN_A_STATEMENT = 900

_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    job_id TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    array_id TEXT,
    max_concurrent INTEGER,
    priority INTEGER NOT NULL,
    preemptible INTEGER NOT NULL,
    simulated INTEGER NOT NULL,
    request TEXT NOT NULL,
    submitted_at REAL NOT NULL,
    status TEXT NOT NULL DEFAULT 'pending',
    reason TEXT NOT NULL DEFAULT 'Not yet seen by the scheduler.',
    held INTEGER NOT NULL DEFAULT 0,
    attempt INTEGER NOT NULL DEFAULT 0,
    evictions INTEGER NOT NULL DEFAULT 0,
    share TEXT,
    started_at REAL,
    protected_until REAL NOT NULL DEFAULT 0,  -- until then it is not evicted, or if it waits, not started
    stop TEXT,  -- 'preempted' or 'cancelled', while a running job is being stopped for `reason`
    ended_at REAL,
    exit_code INTEGER
);
CREATE INDEX jobs_by_status ON jobs (status);
CREATE INDEX jobs_by_array ON jobs (array_id);
CREATE INDEX jobs_by_end ON jobs (ended_at);
CREATE TABLE machine (name TEXT PRIMARY KEY, value TEXT NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class Queue:
    def __init__(self, home: Home) -> None:
        self._path = home.create().queue
        try:
            # Turning the write-ahead log on does not wait its turn as other statements do.
            with ProcessLock(home.scheduler / "opening.lock"):
                if not self._path.exists():
                    self._path.touch(0o600)  # A home that its owner made may be open to others.
                self._inode = self._path.stat().st_ino
                self._db = sqlite3.connect(self._path, timeout=60, isolation_level=None)
                self._db.row_factory = sqlite3.Row
                if version := self._db.execute("PRAGMA user_version").fetchone()[0]:
                    check_format(version, FORMAT_VERSION, self._path)
                else:
                    self._db.execute("PRAGMA journal_mode = WAL")
                    self._db.executescript(_SCHEMA)
        except sqlite3.Error as error:
            self._check_room(error)
            raise CumulusError(f"{self._path} cannot be opened ({error}). Restore it or move it away.") from None

    def __enter__(self) -> "Queue":
        return self

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        self._db.close()
        if isinstance(error, sqlite3.Error):
            self._check_room(error)
            raise CumulusError(f"{self._path} cannot be used ({error}). Try again.") from error

    def _check_room(self, error: sqlite3.Error) -> None:
        if is_lack_of_room(error):
            fix = "Check that its disk has room, and that you may write there. The queue is intact."
            raise NoRoomError(f"{self._path} cannot be written ({error}). {fix}") from error

    def is_in_place(self) -> bool:
        """False once the file has been moved away, as its errors advise, or restored from a copy."""
        with suppress(FileNotFoundError):
            return self._path.stat().st_ino == self._inode
        return False

    @property
    def changes(self) -> int:
        """How many rows have been written through this object."""
        return self._db.total_changes

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """What is read inside stays true until the end."""
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield

    def add(self, jobs: Sequence[Job]) -> None:
        """One job, or the tasks of one array."""
        if jobs[0].spec.after:
            self.set_awaited({**self.awaited(), jobs[0].array_id or jobs[0].job_id: jobs[0].spec.after})
        self._db.executemany(
            "INSERT INTO jobs (job_id, name, array_id, max_concurrent, priority, preemptible, simulated, request,"
            " submitted_at) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [
                (
                    *(job.job_id, job.name, job.array_id, job.spec.max_concurrent, job.spec.priority),
                    *(job.spec.preemptible, job.simulated, _encode(job.request), job.submitted_at),
                )
                for job in jobs
            ],
        )

    def update(self, job_id: str, **columns: object) -> None:
        assignments = ", ".join(f"{column} = ?" for column in columns)
        self._db.execute(f"UPDATE jobs SET {assignments} WHERE job_id = ?", [*map(_encode, columns.values()), job_id])

    def awaited(self) -> dict[str, list[str]]:
        """By job or array, the jobs that it still comes after."""
        return dict(self.fact("after"))

    def set_awaited(self, awaited: Mapping[str, list[str]]) -> None:
        self.set_fact("after", list(awaited.items()))

    def pending_rows(self, job_id: str) -> list[sqlite3.Row]:
        where = "(job_id = ?1 OR array_id = ?1) AND +status = 'pending'"
        return self._db.execute(f"SELECT * FROM jobs WHERE {where}", [job_id]).fetchall()

    def explain(self, reason: str, job_ids: Sequence[str]) -> None:
        """Say why these jobs wait."""
        for first in range(0, len(job_ids), _IDS_IN_A_STATEMENT):
            some = job_ids[first : first + _IDS_IN_A_STATEMENT]
            # The plus keeps SQLite from going through all pending jobs by their index.
            where = f"job_id IN ({','.join('?' * len(some))}) AND +status = 'pending' AND NOT held"
            self._db.execute(f"UPDATE jobs SET reason = ? WHERE {where}", [reason, *some])

    def remove(self, job_ids: Iterable[str]) -> None:
        self._db.executemany("DELETE FROM jobs WHERE job_id = ? AND ended_at IS NOT NULL", [(id,) for id in job_ids])

    def reports(self, job_id: str | None = None, *, ended_since: float = 0.0) -> list[JobReport]:
        where = "job_id = ?1 OR array_id = ?1" if job_id else "ended_at IS NULL OR ended_at >= ?1"
        rows = self._db.execute(f"SELECT * FROM jobs WHERE {where} ORDER BY position", [job_id or ended_since])
        return [_report(row) for row in rows]

    def row(self, job_id: str) -> sqlite3.Row | None:
        found: sqlite3.Row | None = self._db.execute("SELECT * FROM jobs WHERE job_id = ?", [job_id]).fetchone()
        return found

    def running_rows(self) -> list[sqlite3.Row]:
        return self._db.execute("SELECT * FROM jobs WHERE status = 'running' ORDER BY position").fetchall()

    def running(self) -> list[Running]:
        return [
            Running(
                job_id=row["job_id"],
                request=decode_request(row["request"]),
                priority=row["priority"],
                shares=(decode_share(row["share"]),),
                started_at=row["started_at"],
                preemptible=bool(row["preemptible"]),
                protected_until=row["protected_until"],
                stopping=row["stop"] is not None,
                submitted_at=row["submitted_at"],
            )
            for row in self.running_rows()
        ]

    def waiting(self) -> tuple[list[Waiting], list[str]]:
        """The jobs that may start, and the ids of the tasks that their array's `max_concurrent` keeps back."""
        busy = dict(self._db.execute("SELECT array_id, count(*) FROM jobs WHERE status = 'running' GROUP BY array_id"))
        rows = self._db.cursor()
        rows.row_factory = None
        rows.execute(
            "SELECT job_id, request, priority, submitted_at, evictions, array_id, max_concurrent FROM jobs"
            " WHERE status = 'pending' AND NOT held AND protected_until <= ? ORDER BY position",
            [time.time()],
        )
        waiting, kept_back = [], []
        found = rows.fetchall()
        awaited = self.awaited()  # Read last, so that a job which is added meanwhile is either in both or not found.
        for job_id, request, priority, submitted_at, evictions, array_id, max_concurrent in found:
            if (array_id or job_id) in awaited:
                continue
            if max_concurrent is not None:
                busy[array_id] = busy.get(array_id, 0) + 1
                if busy[array_id] > max_concurrent:
                    kept_back.append(job_id)
                    continue
            waiting.append(Waiting(job_id, decode_request(request), priority, submitted_at, evictions))
        return waiting, kept_back

    def past_requests(self) -> list[Request]:
        rows = self._db.execute("SELECT request FROM jobs ORDER BY position DESC LIMIT ?", [REMEMBERED])
        return [decode_request(request) for (request,) in reversed(rows.fetchall())]

    def last_start(self) -> float:
        return float(self._db.execute("SELECT max(started_at) FROM jobs").fetchone()[0] or 0)

    def has_unfinished(self) -> bool:
        return self._db.execute("SELECT 1 FROM jobs WHERE ended_at IS NULL LIMIT 1").fetchone() is not None

    def has_unfinished_gpu_jobs(self) -> bool:
        requests = self._db.execute("SELECT request FROM jobs WHERE ended_at IS NULL")
        return any(decode_request(request).gpu_count for (request,) in requests)

    def fact(self, name: str) -> list[Any]:
        """Of the machine: its `simulated_gpus`, its `drained` GPUs, its daemon's `settings`, and so on."""
        row = self._db.execute("SELECT value FROM machine WHERE name = ?", [name]).fetchone()
        return list(json.loads(row[0])) if row else []

    def set_fact(self, name: str, value: Sequence[object]) -> None:
        self._db.execute("INSERT OR REPLACE INTO machine VALUES (?, ?)", [name, json.dumps(value)])

    def store(self, job_id: str, state: JobState, **columns: object) -> None:
        """The table knows only two causes of a stop. The reason says more."""
        stop = state.stop and ("cancelled" if state.stop == "cancelled" else "preempted")
        self.update(job_id, **{**vars(state), "stop": stop, **columns})


def state_of(row: sqlite3.Row) -> JobState:
    values = {item.name: row[item.name] for item in fields(JobState)}
    return JobState(**{**values, "request": decode_request(row["request"]), "held": bool(row["held"])})


def _encode(value: object) -> object:
    if isinstance(value, str):  # A reason may quote a file name that is not UTF-8, which SQLite refuses.
        return value.encode(errors="replace").decode()
    return json.dumps(as_dict(value)) if isinstance(value, Request | Share) else value


@lru_cache(maxsize=2**14)
def decode_request(text: str) -> Request:
    return request_from_dict(json.loads(text))


def decode_share(text: str) -> Share:
    values = json.loads(text)
    return Share(values["node"], tuple(values["gpu_ids"]), tuple(values["vram_bytes"]))


def _report(row: sqlite3.Row) -> JobReport:
    share = decode_share(row["share"]) if row["share"] else None
    same = ("job_id", "name", "reason", "priority", "submitted_at", "started_at", "ended_at", "attempt", "evictions")
    return JobReport(
        **{column: row[column] for column in (*same, "exit_code", "array_id")},
        status=JobStatus(row["status"]),
        held=bool(row["held"]),
        simulated=bool(row["simulated"]),
        nodes=[share.node] if share else [],
        gpus=list(share.gpu_ids) if share else [],
        vram_bytes=min(share.vram_bytes, default=None) if share else decode_request(row["request"]).vram_bytes,
    )
