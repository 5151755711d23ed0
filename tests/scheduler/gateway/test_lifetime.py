import socket
from contextlib import ExitStack
from dataclasses import asdict, replace
from urllib.parse import urlsplit

import psutil
import pytest

from cumulus import CumulusError, InputError
from cumulus.storage.files import write_record
from cumulus_scheduler.gateway.control import GatewayControl
from cumulus_scheduler.jobs.attempts import AttemptFiles
from cumulus_scheduler.supervision import endpoints
from cumulus_scheduler.supervision.commands import free_port
from waiting import until


def test_the_url_outlasts_an_eviction_and_the_gateways_death_and_nothing_outlasts_the_job(cluster, serve):
    port, gateway = free_port(), GatewayControl(cluster.home)
    service = serve(service_port=port, priority=2)
    assert service.echo()["headers"]["host"] == f"127.0.0.1:{port}"

    urgent = cluster.occupy(priority=9)
    with socket.create_server(("127.0.0.1", port)):  # Someone else takes the port meanwhile.
        assert service.status() == 503
        assert cluster.client.wait_for_tunnel(service.job_id, timeout=0) is None
    cluster.dismiss(urgent)
    assert cluster.client.wait_for_tunnel(service.job_id, timeout=120) == service.url
    assert service.echo()["attempt"] == "2"

    killed = gateway.pid()
    psutil.Process(killed).kill()
    until(lambda: service.status() == 200 and gateway.pid() != killed)

    cluster.client.cancel(service.job_id)
    assert cluster.client.wait_for_tunnel(service.job_id) is None
    until(lambda: gateway.pid() is None)
    assert service.status() is None
    assert urlsplit(serve().url).netloc == urlsplit(service.url).netloc


def test_each_job_has_its_own_port_and_the_key_that_it_was_submitted_with(cluster, serve, monkeypatch):
    first = serve()
    monkeypatch.setenv("CUMULUS_API_KEY", "chosen-by-the-user")
    second = serve()
    assert second.key == "chosen-by-the-user"
    assert [first.echo()["job"], second.echo()["job"]] == [first.job_id, second.job_id]
    assert first.status(job_id=second.job_id) == second.status(job_id=first.job_id) == 401


def test_a_taken_port_fails_the_job_with_the_fix(cluster):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job_id = cluster.run("print('ran')", "failed", service_port=taken.getsockname()[1])
    assert "service_port=0" in cluster.client.get_job(job_id).reason
    assert "is in use" in cluster.command("tunnel", job_id, expect=2).stderr


def test_a_stranger_on_the_jobs_port_is_not_taken_for_the_job(cluster):
    port = free_port()
    job_id = cluster.occupy(service_port=port)
    with socket.create_server(("127.0.0.1", port)):
        assert cluster.client.wait_for_tunnel(job_id, timeout=1.5) is None


def test_a_job_without_a_port_has_no_tunnel(cluster):
    with pytest.raises(InputError, match="has no service_port"):
        cluster.client.wait_for_tunnel(cluster.submit("pass"), timeout=60)


def test_settings_move_the_gateway_and_name_its_public_url(cluster, serve):
    service = serve()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        cluster.configure(gateway_port=port, gateway_url="https://proxy.example/gpu/")
        with pytest.raises(InputError, match=f"{port}.*gateway_port"):
            cluster.client.wait_for_tunnel(service.job_id)
    assert cluster.client.wait_for_tunnel(service.job_id) == f"https://proxy.example/gpu/{service.job_id}"
    assert service.status() is None
    service.url = f"http://127.0.0.1:{port}"
    assert service.status() == 200


def test_a_server_on_another_nodes_loopback_is_told_to_listen_more_widely(cluster):
    job_id = cluster.occupy(service_port=0)
    endpoint = endpoints.Endpoint(node="elsewhere", address="127.0.0.1", port=8000, pid=1, descriptor=3, inode=1)
    path = AttemptFiles(cluster.client.folder(job_id), 1).path / "service.json"
    write_record(path, asdict(endpoint), endpoints.FORMAT_VERSION)
    with pytest.raises(CumulusError, match=r"elsewhere.*listen on 0\.0\.0\.0"):
        cluster.client.wait_for_tunnel(job_id)
    assert replace(endpoint, address="0.0.0.0").host == "elsewhere"


def test_past_its_descriptors_the_gateway_says_503_and_then_serves_again(cluster, serve):
    service, gateway = serve(), GatewayControl(cluster.home)
    process = psutil.Process(gateway.pid())
    soft, hard = process.rlimit(psutil.RLIMIT_NOFILE)
    assert soft == hard
    process.rlimit(psutil.RLIMIT_NOFILE, (62, 62))

    with ExitStack() as streams:
        statuses = [streams.enter_context(service.open("/stream?until=never")).status for _ in range(30)]

    assert statuses == [200] * 10 + [503] * 20
    until(lambda: service.status() == 200)
