import subprocess
import sys

PROGRAM = """
import sys
import cumulus_scheduler.placement.records
print("numpy" in sys.modules)
from cumulus_scheduler.placement import schedule
print("numpy" in sys.modules, schedule([], [], [], now=0))
"""


def test_numpy_is_loaded_for_scheduling_and_not_for_the_records():
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True, timeout=300)
    assert output.splitlines() == ["False", "True []"]
