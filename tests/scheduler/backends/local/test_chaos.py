import json
import subprocess
import sys


def test_a_short_storm_changes_no_result_and_loses_nothing(pytestconfig):
    kinds = [f"--kind={kind}" for kind in ("plain", "buggy", "loop", "loop on two ranks")]
    argv = [sys.executable, "-m", "benchmarks.chaos", "--jobs=12", "--faults=15", *kinds]

    result = subprocess.run(argv, cwd=pytestconfig.rootpath, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert report["outcomes"]["same_result"] == sum(report["jobs"].values()) - report["jobs"]["buggy"]
    assert report["faults"]["all"] >= 15
    assert report["attempts"] > sum(report["jobs"].values()) >= 12
