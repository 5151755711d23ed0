"""`python -m cumulus_predictor`: the predictor's commands, where the scheduler's dependencies are not installed."""

from cumulus.text.console import run_app
from cumulus_predictor.commands import app

run_app(app)
