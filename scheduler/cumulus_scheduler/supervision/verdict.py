"""Why a script ended, from its exit status, the outcome that it recorded and its last output."""

import re
import signal
import textwrap
from collections.abc import Sequence

from cumulus.runs.attempt import Outcome
from cumulus.vram.meter import OUT_OF_MEMORY_PHRASES
from cumulus_scheduler.jobs.attempts import SIGNALLED_FROM_OUTSIDE, Exit

_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP)
_EXCEPTION = re.compile(r"^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)\b.*)$", re.MULTILINE)
_DOCKER_FOOTER = re.compile(r"^(Run|See) 'docker run --help'.*$", re.MULTILINE)
_LONGEST_QUOTE = 300
_MOST_LINES_QUOTED = 8


def judge_failure(codes: Sequence[int], outcome: Outcome | None, output: str) -> Exit:
    """For ranks that ended with these non-zero statuses before the supervisor had asked any to stop."""
    if outcome == "preempted":
        return Exit("preempted", SIGNALLED_FROM_OUTSIDE, codes[0])
    # When one rank is killed its peers fail too, and theirs is not the cause.
    for code in codes:
        if code in _FROM_OUTSIDE:
            return Exit("lost", f"was killed by {signal.Signals(-code).name}", code)
    code = codes[0]
    exceptions = _EXCEPTION.findall(output)
    # A script that searches for its batch size reports running out of memory, and may die of something else later.
    fatal = "\n".join(line for line in output.splitlines() if not exceptions or re.search("Error|Exception", line))
    if outcome == "oom" or any(phrase in fatal for phrase in OUT_OF_MEMORY_PHRASES):
        return Exit("oom", "ran out of GPU memory", code)
    ending = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
    last_words = exceptions or _DOCKER_FOOTER.sub("", output).strip().splitlines()
    return Exit("failed", f"{ending}: {last_words[-1].strip()[:_LONGEST_QUOTE]}" if last_words else ending, code)


def judge(codes: Sequence[int], outcome: Outcome | None, cause: Exit | None) -> Exit:
    """For an attempt whose ranks have all ended. `cause` is why they were told to stop, if they were."""
    if cause is None:
        if outcome == "preempted":
            return Exit("preempted", SIGNALLED_FROM_OUTSIDE, 0)
        return Exit("succeeded", "finished", 0)
    # Status 0 after a signal proves nothing: plain Lightning exits so on SIGTERM, with its work undone.
    if cause.kind == "preempted" and outcome == "completed" and not any(codes):
        return Exit("succeeded", "finished", 0)
    if cause.kind == "preempted" and cause.message != SIGNALLED_FROM_OUTSIDE:
        saved = "it saved a checkpoint" if outcome == "preempted" else "it recorded no checkpoint"
        return Exit("preempted", f"{cause.message}; {saved}", codes[0])
    return cause


def installers_words(output: str) -> str:
    """Short enough for a table: pip lists every version that there is, on the line that names the problem."""
    lines = output.rpartition(" said:\n")[2].splitlines()[-_MOST_LINES_QUOTED:]
    return "\n".join(textwrap.shorten(line, _LONGEST_QUOTE // 2, placeholder=" ...") for line in lines)
