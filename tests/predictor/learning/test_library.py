import subprocess
import sys
from pathlib import Path

from cumulus.text.documents import toml_document

# As in an environment that has no XGBoost.
WITHOUT = """
import sys
from cumulus.storage.home import Home
from cumulus_predictor.learning.library import provide_xgboost
sys.path = [entry for entry in sys.path if "site-packages" not in entry]
provide_xgboost(Home.locate())
import xgboost_cpu
print(xgboost_cpu.__file__)
"""


def run():
    return subprocess.run([sys.executable, "-c", WITHOUT], capture_output=True, text=True)


def test_installing_cumulus_brings_no_xgboost():
    path = Path(__file__).parents[3] / "pyproject.toml"
    assert "xgboost" not in str(toml_document(path.read_text(), path)["project"]["dependencies"])


def test_it_is_installed_once_in_the_home_or_the_failure_has_the_fix(home, wheel):
    assert "The history is kept. Install 'xgboost-cpu>=3.0'" in run().stderr
    wheel("xgboost_cpu", "3.0")
    first, second = run(), run()
    assert first.stdout == second.stdout
    assert first.stdout.startswith(str(home.cache))
    assert ("Installing" in first.stderr, second.stderr) == (True, "")
