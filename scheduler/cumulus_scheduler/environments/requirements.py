"""A job's packages: checked at submit, and installed only if this interpreter lacks some.

`python -m cumulus_scheduler.environments.requirements CACHE RESULT_FILE -- LINE...` installs them, and writes the path
of the Python that has them to RESULT_FILE.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from cumulus.errors import CumulusError
from cumulus.storage.files import replacing
from cumulus_scheduler.environments.requirement_lines import CONSTRAINT, read_requirements, without_options

if TYPE_CHECKING:
    from packaging.requirements import Requirement

__all__ = ["ensure_environment", "is_satisfied", "read_requirements"]


def is_satisfied(lines: Sequence[str]) -> bool:
    """Whether this interpreter has what `lines` ask for. A path or URL never counts as installed."""
    if not lines:
        return True
    try:
        from packaging.requirements import InvalidRequirement, Requirement
    except ImportError:  # An image may lack it. pip then gives the answer, more slowly.
        return False
    for line in lines:
        if line.startswith(("--editable", "--requirement", "--constraint ")):
            return False
        if line.startswith("-") and not line.startswith(CONSTRAINT):
            continue
        try:
            requirement = Requirement(without_options(line.removeprefix(CONSTRAINT)))
        except InvalidRequirement:
            return False
        applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
        if applies and not _is_installed(requirement, set(), optional=line.startswith(CONSTRAINT)):
            return False
    return True


def ensure_environment(lines: Sequence[str], cache: Path) -> Path:
    """The Python of a cached environment that has `lines` on top of this interpreter's packages.

    Safe to call from several processes, and to kill. pip's output goes to standard error.
    """
    # Most jobs install nothing, and should not wait for these imports.
    from cumulus_scheduler.environments import venvs

    return venvs.ensure_environment(lines, cache)


def _is_installed(requirement: "Requirement", seen: set[str], *, optional: bool = False) -> bool:
    """An installed package is trusted to have its own dependencies, but not those of its extras."""
    from importlib import metadata

    from packaging.requirements import Requirement

    if str(requirement) in seen:
        return True
    seen.add(str(requirement))
    try:
        installed = metadata.distribution(requirement.name)
        if requirement.url:
            return False
        if requirement.specifier and not requirement.specifier.contains(installed.version, prereleases=True):
            return False
        dependencies = [Requirement(line) for line in installed.requires or ()] if requirement.extras else []
    except metadata.PackageNotFoundError:
        return optional
    except ValueError:  # A version or dependency from before today's rules.
        return False
    return all(
        _is_installed(dependency, seen)
        for dependency in dependencies
        if dependency.marker and any(dependency.marker.evaluate({"extra": extra}) for extra in requirement.extras)
    )


def _main(arguments: Sequence[str]) -> int:
    if arguments[2:3] != ["--"]:
        print(__doc__, file=sys.stderr)
        return 2
    try:
        lines = arguments[3:]
        python = Path(sys.executable) if is_satisfied(lines) else ensure_environment(lines, Path(arguments[0]))
        with replacing(Path(arguments[1])) as result:
            result.write(os.fsencode(python))
    except (CumulusError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
