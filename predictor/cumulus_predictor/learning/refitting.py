"""Decides when the site's model is refitted. Nothing heavy is imported until it is."""

import os
from collections.abc import Collection
from importlib.util import find_spec
from typing import TYPE_CHECKING

from cumulus.errors import CumulusError, NewerFormatError
from cumulus.process.background import start_detached
from cumulus.profiles.history import History
from cumulus.storage.files import read_record, write_record
from cumulus.storage.home import Home
from cumulus.storage.locks import ProcessLock

if TYPE_CHECKING:
    from cumulus_predictor.learning.site import Refit

FORMAT_VERSION = 1

_FEWEST_NEW_PROFILES = 5
_SMALLEST_GROWTH = 0.1


def refit_if_due() -> "Refit | None":
    """Refit once the history has grown by five profiles and by a tenth. None if not, or if another process is at it."""
    home = Home.locate()
    if not home.history.exists() or not _is_due(home):
        return None
    lock = _lock(home)
    if not lock.acquire():
        return None
    try:
        return _refit(home) if _is_due(home) else None
    finally:
        lock.release()


def refit_in_background(home: Home) -> None:
    """A machine that only measures may lack pandas. Its profiles are learned from wherever they are imported."""
    if find_spec("pandas"):
        start_detached(__name__, home=home, log=home.predictor / "refit.log")


def refit_now() -> "Refit":
    with _lock(home := Home.locate().create()):
        return _refit(home)


def forget(ids: Collection[str]) -> None:
    """Remove these profiles. The site's model goes first, and the next refit is due at once."""
    from cumulus_predictor.correction.site import check_replaceable, site_model_path

    with _lock(home := Home.locate()):
        check_replaceable()
        site_model_path(home).unlink(missing_ok=True)
        (home.predictor / "refit.json").unlink(missing_ok=True)
        History(home.history).remove(ids)


def _lock(home: Home) -> ProcessLock:
    return ProcessLock(home.predictor / "refit.lock")


def _described_profiles(home: Home) -> int:
    from cumulus_predictor.experience.rehearsed import rehearsed_jobs

    runs = [(bool(profile.workload), profile.fingerprint) for profile in History(home.history).profiles()]
    rehearsed = rehearsed_jobs(home, {fingerprint for _, fingerprint in runs})
    return sum(has_workload or fingerprint in rehearsed for has_workload, fingerprint in runs)


def _is_due(home: Home) -> bool:
    from cumulus_predictor.correction.site import is_outdated

    try:
        seen = (read_record(home.predictor / "refit.json", FORMAT_VERSION) or {}).get("profiles", 0)
    except NewerFormatError:
        return False
    except CumulusError:
        seen = 0
    return is_outdated(home) or bool(
        abs(_described_profiles(home) - seen) >= max(_FEWEST_NEW_PROFILES, _SMALLEST_GROWTH * seen)
    )


def _refit(home: Home) -> "Refit":
    from cumulus_predictor.correction.site import check_replaceable, is_outdated, site_model_path
    from cumulus_predictor.learning.library import provide_xgboost

    check_replaceable()
    # Written first, so that a history which makes the fit fail is not tried again after every job.
    write_record(home.predictor / "refit.json", {"profiles": _described_profiles(home)}, FORMAT_VERSION)
    if is_outdated(home):
        site_model_path(home).unlink()
    provide_xgboost(home)
    from cumulus_predictor.learning.runs import record_run
    from cumulus_predictor.learning.site import refit

    result = refit()
    if result.error_before is not None:
        record_run("refit", {"adopted": result.adopted, "reason": result.reason}, result.figures())
    return result


if __name__ == "__main__":
    os.nice(10)
    if result := refit_if_due():
        print(result.summary)
