"""The predictor's commands. Each imports what it needs only when it runs, to keep `--help` and `predict` quick."""

import typer

from cumulus_predictor.commands import predict

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(predict.app)
