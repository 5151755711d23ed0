"""Commands that show Cumulus working, or say why it is not."""

from dataclasses import asdict

import typer

from cumulus.text.console import JsonFlag, print_json

app = typer.Typer()


@app.command()
def demo(json: JsonFlag = False) -> None:
    """Run the whole loop in a minute or two: size, place, evict, resume, measure and track."""
    from cumulus_scheduler.demo.story import run_demo

    summary = run_demo(quiet=json)
    if json:
        print_json(summary)


@app.command()
def doctor(json: JsonFlag = False) -> None:
    """Check what is and is not working here. Exits with 1 if something is broken."""
    from cumulus_scheduler.doctor import examine

    findings = examine()
    if json:
        print_json([asdict(finding) for finding in findings])
    else:
        for finding in findings:
            print(f"{finding.state:<8} {finding.subject:<13} {finding.detail}")
    raise typer.Exit(1 if any(finding.state == "broken" for finding in findings) else 0)
