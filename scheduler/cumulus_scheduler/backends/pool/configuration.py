"""HTCondor's configuration for a head and for a worker. It is written afresh at each start, and nobody edits it."""

import shlex
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from cumulus.errors import InputError
from cumulus.storage.files import replacing
from cumulus_scheduler.backends.pool.condor import QUEUE, SHARED_SETTINGS, privileged, program, quoted, route_to
from cumulus_scheduler.backends.pool.roles import PLACER, Role

LEASE_SECONDS = 7200
"""For how long a job runs on while its worker cannot reach the head."""
UPLOAD_SECONDS = 1800
"""What a job has, after its grace time, to send what it saved. It is off the GPU by then."""

_PACKAGE = __name__.rpartition(".")[0]
# The head's daemons run as one account, and would read or write whichever file one of these names.
_REMOVED = (
    *("UserLog", "DAGManNodesLog", "x509userproxy", "SpooledOutputFiles", "OutputDestination", "FailureFiles"),
    *("TransferOutputRemaps", "TransferInputRemaps", "TransferPlugins", "TransferQueueInputList", "PublicInputFiles"),
    *("TransferIntermediate", "DataReuseManifestSHA256", "TransferCheckpoint", "CheckpointDestination", "OrigCmd"),
    *("ContainerImage", "ScitokensFile", "OriginalOut", "OriginalErr", "PreserveRelativePaths", "GridResource"),
    "ManagedManager",
)
_EMPTIED = ("In", "Out", "Err")
_FIXED = ("Iwd", "Cmd", "TransferExecutable", "TransferInput", "TransferOutput", "Requirements", "JobUniverse")
_RELATIVE_NAMES = r"^([a-zA-Z0-9_-][a-zA-Z0-9_.-]*(/[a-zA-Z0-9_-][a-zA-Z0-9_.-]*)*,?)*$"


def check_path(role: Role) -> None:
    if odd := [sign for sign in str(role.path) if sign in "$,;#\"'\\" or sign.isspace()]:
        problem = f"has a {odd[0]!r} in it, which HTCondor cannot take in a {role.kind}'s folder"
        raise InputError("CUMULUS_HOME", str(role.home.root), problem, "Set it to a plainer path.")


def journal(head: Role) -> Path:
    """HTCondor appends to it whenever a letter comes or an attempt ends."""
    return head.path / "spool" / "queue.journal"


def signing_settings(role: Role) -> dict[str, str]:
    keys = role.path / "keys"
    return {"SEC_PASSWORD_DIRECTORY": str(keys), "SEC_TOKEN_POOL_SIGNING_KEY_FILE": str(keys / "POOL")}


def write_configuration(role: Role, revoked: Iterable[str] = ()) -> Path:
    """`revoked` are the ids of tokens."""
    terms, release = role.terms(), Path(program("condor_master")).parent.parent
    head_ip, own_ip = route_to(terms.host, terms.port)
    for name in ("log", "spool", "execute", "lock"):
        (role.path / name).mkdir(exist_ok=True)
    settings = {
        **SHARED_SETTINGS,
        **signing_settings(role),
        "RELEASE_DIR": release,
        "LIBEXEC": next(release.glob("lib*/**/condor_shared_port")).parent,
        "LOCAL_DIR": role.path,
        "LOCK": role.path / "lock",
        "RUN": role.path / "lock",
        "COLLECTOR_HOST": f"{head_ip}:{terms.port}",
        "NETWORK_INTERFACE": own_ip,
        # A worker's address may change, and the head reaches it through the connection that it has made.
        "BIND_ALL_INTERFACES": role.kind == "worker" and not own_ip.startswith("127."),
        "SEC_TOKEN_DIRECTORY": role.tokens,
        "SEC_TOKEN_SYSTEM_DIRECTORY": role.tokens,
        "SEC_DEFAULT_SESSION_DURATION": 600,
        "ALLOW_READ": "*@pool",
        **dict.fromkeys(("ALLOW_DAEMON", "ALLOW_NEGOTIATOR", "ALLOW_ADMINISTRATOR"), "condor@pool"),
        "ENABLE_URL_TRANSFERS": "false",
        "ENABLE_SSH_TO_JOB": "false",
        "PREEN": "",
        "MAIL": "/bin/true",
        "BASE_CGROUP": "",
        "MASTER_NEW_BINARY_RESTART": "NEVER",
        "MASTER_BACKOFF_CONSTANT": 1,
        "MASTER_BACKOFF_CEILING": 20,
        # AES does not work over UDP, and a daemon whose signs of life do not arrive is killed after an hour.
        "WANT_UDP_COMMAND_SOCKET": "false",
        "TCP_KEEPALIVE_INTERVAL": 10,
        "STARTER_HANDLES_ALIVES": "false",
        **(_for_head(role, revoked) if role.kind == "head" else _for_worker(role)),
    }
    path = role.path / "condor_config"
    with replacing(path) as stream:
        stream.write("".join(map(_line, settings.items())).encode())
    return path


def _for_head(role: Role, revoked: Iterable[str]) -> Mapping[str, object]:
    is_foreign = f"User =!= {quoted(PLACER)}"
    rules = [
        f"REQUIREMENTS {is_foreign}",
        *(f"DELETE {name}" for name in _REMOVED),
        *(f'SET {name} "/dev/null"' for name in _EMPTIED),
        'SET Cmd "/bin/true"',
        "SET TransferExecutable false",
        "SET Requirements false",
        "EVALSET JobUniverse JobUniverse",
        'EVALSET TransferInput TransferInput ?: ""',
        'EVALSET TransferOutput TransferOutput ?: ""',
        f"EVALSET Iwd strcat({quoted(f'{role.path}/members/')}, User)",
    ]
    return {
        "DAEMON_LIST": "MASTER, SHARED_PORT, COLLECTOR, NEGOTIATOR, SCHEDD, PLACER",
        "PLACER": _script(role, "placer", "head.placer"),
        "SHARED_PORT_PORT": role.terms().port,
        "SCHEDD_NAME": QUEUE,
        "QUEUE_SUPER_USERS": PLACER,
        "ALLOW_WRITE": f"{PLACER}, condor@pool, member-*@pool, jobs-*@pool",
        **dict.fromkeys(("ALLOW_ADVERTISE_STARTD", "ALLOW_ADVERTISE_MASTER"), "condor@pool, worker-*@pool"),
        "SEC_TOKEN_REVOCATION_EXPR": f"stringListMember(jti, {quoted(','.join(revoked))})",
        "SEC_ISSUED_TOKEN_EXPIRATION": 1,  # Or a member could have the head sign a token that outlives their own.
        "NEGOTIATOR_INTERVAL": 5,
        "NEGOTIATOR_CYCLE_DELAY": 1,
        "NEGOTIATOR_MIN_INTERVAL": 1,
        "NEGOTIATOR_INFORM_STARTD": "false",
        "NEGOTIATOR_CONSIDER_PREEMPTION": "false",
        "NEGOTIATOR_SUBMITTER_CONSTRAINT": f"Name == {quoted(PLACER)}",
        "SCHEDD_MIN_INTERVAL": 1,
        "SCHEDD_INTERVAL": 5,
        "ALIVE_INTERVAL": 10,
        "HISTORY": "",
        "QUEUE_CLEAN_INTERVAL": 600,  # Every letter adds kilobytes to the journal, which a restart reads whole.
        "START_LOCAL_UNIVERSE": "false",
        "START_SCHEDULER_UNIVERSE": "false",
        "SCHEDD_ALLOW_LATE_MATERIALIZE": "false",
        "JOB_TRANSFORM_NAMES": "Members",
        "JOB_TRANSFORM_Members": "\n".join(rules),
        # A member may export jobs, to a job_queue.log in any folder, and importing them would pass the protection by.
        "JOB_QUEUE_LOG": journal(role),
        "IMMUTABLE_JOB_ATTRS": "ManagedManager QDate",
        "PROTECTED_JOB_ATTRS": " ".join([*_REMOVED, *_EMPTIED, *_FIXED]),
        "SUBMIT_REQUIREMENT_NAMES": "OwnFiles",
        "SUBMIT_REQUIREMENT_OwnFiles": f"User =?= {quoted(PLACER)} || "
        f"(JobUniverse == 5 && regexp({quoted(_RELATIVE_NAMES)}, TransferOutput))",
        "SUBMIT_REQUIREMENT_OwnFiles_REASON": quoted("This pool takes jobs from `cumulus submit` alone."),
    }


def _for_worker(role: Role) -> Mapping[str, object]:
    return {
        "DAEMON_LIST": "MASTER, STARTD",
        "USE_SHARED_PORT": "false",
        "STARTD_NAME": f"{role.terms().name}@pool",
        "MASTER_NAME": f"{role.terms().name}@pool",
        "CCB_ADDRESS": "$(COLLECTOR_HOST)",
        "CCB_RECONNECT_TIME": 5,
        "CCB_HEARTBEAT_INTERVAL": 30,
        "UPDATE_INTERVAL": 3,
        "STARTER_UPDATE_INTERVAL": 30,
        "POLLING_INTERVAL": 1,
        "RUNBENCHMARKS": "false",
        "SEC_USE_FAMILY_SESSION": "false",  # Or it takes a head on the same machine for one of its own daemons.
        # Placement has decided what fits, so these are only how many jobs HTCondor will hold at once.
        "NUM_CPUS": 256,
        "MEMORY": 2**20,
        "NUM_SLOTS_TYPE_1": 1,
        "SLOT_TYPE_1": "100%",
        "SLOT_TYPE_1_PARTITIONABLE": "true",
        "STARTD_DETECT_GPUS": "",
        "SINGULARITY": "",
        "DOCKER": "",
        "MOUNT_UNDER_SCRATCH": "",
        "CLAIM_WORKLIFE": 0,
        "IS_OPEN": "(CumulusIsOpen && MyCurrentTime < CumulusFreshUntil) =?= true",
        "START": f"TARGET.User =?= {quoted(PLACER)} && $(IS_OPEN)",
        "IS_OWNER": "false",
        "PREEMPT": "!($(IS_OPEN))",
        "WANT_SUSPEND": "false",
        "WANT_VACATE": "true",
        "MachineMaxVacateTime": 86400,
        "USER_JOB_WRAPPER": _script(role, "runner", "worker.runner"),
        "STARTD_CRON_JOBLIST": "OFFER",
        "STARTD_CRON_OFFER_EXECUTABLE": _script(role, "offer", "worker.watch"),
        "STARTD_CRON_OFFER_MODE": "WaitForExit",
        "STARTD_CRON_OFFER_PERIOD": 1,
        "STARTD_CRON_AUTOPUBLISH": "If_Changed",
    }


def _script(role: Role, name: str, module: str) -> Path:
    """What HTCondor starts in order to run one of our modules."""
    variables = {**role.terms().environment, "CUMULUS_HOME": str(role.home.root)}
    assignments = [f"{variable}={value}" for variable, value in variables.items()]
    exports = "".join(f"export {shlex.quote(assignment)}\n" for assignment in assignments)
    command = shlex.join(privileged(sys.executable, "-m", f"{_PACKAGE}.{module}"))
    with replacing(path := role.path / name, 0o700) as stream:
        log = shlex.quote(str(role.logs / f"{name}.log"))
        stream.write(f'#!/bin/sh\n{exports}exec {command} "$@" 2>>{log}\n'.encode(errors="surrogateescape"))
    return path


def _line(setting: tuple[str, object]) -> str:
    name, value = setting
    return f"{name} @=end\n{value}\n@end\n" if "\n" in str(value) else f"{name} = {value}\n"
