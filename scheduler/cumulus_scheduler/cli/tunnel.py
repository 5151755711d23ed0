"""`cumulus tunnel`."""

from typing import Annotated

import typer

from cumulus.errors import CumulusError
from cumulus.text.console import JsonFlag, print_json, printable
from cumulus_scheduler.cli.arguments import JobId, client

app = typer.Typer()


@app.command()
def tunnel(
    job_id: JobId,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for the job's server.")] = 300,
    key: Annotated[bool, typer.Option("--key", help="Print the job's API key instead, without waiting.")] = False,
    json: JsonFlag = False,
) -> None:
    """Wait until a job with a service port is listening, and print its URL.

    \b
    curl -H "X-API-Key: $(cumulus tunnel JOB --key)" "$(cumulus tunnel JOB)/health"
    """
    from cumulus_scheduler.gateway.keys import api_key

    cumulus = client()
    if key:
        folder = cumulus.folder(cumulus.get_job(job_id).job_id, parts=())
        name, value = "api_key", api_key(cumulus.home, folder.environment())
    elif url := cumulus.wait_for_tunnel(job_id, timeout):
        name, value = "url", url
    else:
        job = cumulus.get_job(job_id)
        raise CumulusError(f"Job {job_id} is not listening on its port. Status: {job.status}. {printable(job.reason)}")
    print_json({"job_id": job_id, name: value}) if json else print(value)
