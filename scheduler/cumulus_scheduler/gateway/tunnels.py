"""The client's side: waiting until a job can be reached."""

from cumulus.errors import CumulusError, InputError
from cumulus.storage.home import Home
from cumulus_scheduler.gateway.control import GatewayControl
from cumulus_scheduler.jobs.folder import JobFolder
from cumulus_scheduler.jobs.settings import SharedSettings
from cumulus_scheduler.supervision.endpoints import find_endpoint


def tunnel_url(home: Home, settings: SharedSettings, folder: JobFolder) -> str | None:
    """The job's URL if its server is listening now."""
    if folder.job().spec.service_port is None:
        raise InputError("job", folder.run_id, "has no service_port", "Submit it with the port that it serves on.")
    if (endpoint := find_endpoint(folder)) is None:
        return None
    if endpoint.host is None:
        raise CumulusError(
            f"Job {folder.run_id} listens only on the loopback address of {endpoint.node}, which the gateway cannot "
            "reach from here. Have it listen on 0.0.0.0."
        )
    return GatewayControl(home).open(folder.run_id, settings)
