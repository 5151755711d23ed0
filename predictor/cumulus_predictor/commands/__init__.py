"""The predictor's commands. Each imports what it needs only when it runs, to keep `--help` and `predict` quick."""

import typer

from cumulus_predictor.commands import history, models, predict, profile, rehearse, train

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(predict.app)
app.add_typer(models.app)
app.add_typer(rehearse.app)
app.add_typer(profile.app)
app.add_typer(train.app)
app.add_typer(history.app, name="history")
