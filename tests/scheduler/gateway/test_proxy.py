import asyncio
import gzip
import hashlib
import http.client
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import aiohttp
import psutil
import pytest

from cumulus_scheduler.gateway.control import GatewayControl
from waiting import until

pytestmark = pytest.mark.xdist_group("gateway")


@pytest.mark.parametrize(
    ("name", "value"), [("X-API-Key", "{}"), ("Authorization", "Bearer {}"), ("authorization", "bearer  {}")]
)
def test_either_header_opens_it_and_the_job_never_sees_the_key(service, name, value):
    seen = service.echo(headers={name: value.format(service.key)})
    assert seen["job"] == service.job_id
    assert service.key not in json.dumps(seen)


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"X-API-Key": ""},
        {"X-API-Key": "{}x"},
        {"X-API-Key": "clé"},
        {"Authorization": "Bearer"},
        {"Authorization": "{}"},
        {"Authorization": "Basic {}"},
    ],
)
def test_a_request_without_the_key_is_refused(service, headers):
    with service.open(headers={name: value.format(service.key) for name, value in headers.items()}) as response:
        assert response.status == 401
        assert "X-API-Key" in json.load(response)["error"]


def test_the_servers_own_login_passes_beside_the_key(service):
    seen = service.echo(headers={"X-API-Key": service.key, "Authorization": "Bearer its-own"})
    assert seen["headers"]["authorization"] == "Bearer its-own"


@pytest.mark.parametrize("job_id", ["0badf00d", "..", "%2e%2e", "favicon.ico"])
def test_only_one_who_has_the_key_learns_that_a_job_does_not_exist(service, job_id):
    assert service.status(job_id=job_id, headers={}) == 401
    assert service.status(job_id=job_id) == 404


@pytest.mark.parametrize("path", ["/", "/v1/a%2Fb%20c?x=1&x=%26+2", "/a/../b", "//double", "/@name/x:1"])
def test_the_path_reaches_the_job_as_it_was_written(service, path):
    assert service.echo(path)["target"] == path


def test_the_host_header_does_not_choose_where_a_request_goes(service):
    with socket.create_server(("127.0.0.1", 0)) as other:
        address = f"127.0.0.1:{other.getsockname()[1]}"
        for path, headers in [("/", {"Host": address}), (f"//{address}/", {})]:
            assert service.echo(path, headers={"X-API-Key": service.key, **headers})["job"] == service.job_id
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()


@pytest.mark.parametrize("headers", [{}, {"Content-Encoding": "gzip"}, {"Expect": "100-continue"}])
@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_arrives_unchanged(service, headers, chunked):
    body = gzip.compress(random.Random(0).randbytes(3_000_000), 0)
    sent = iter([body[:1000], body[1000:]]) if chunked else body
    seen = service.echo("/", "PUT", sent, {"X-API-Key": service.key, **headers})
    assert (seen["method"], seen["body"]) == ("PUT", hashlib.sha256(body).hexdigest())
    assert "content-type" not in seen["headers"]


def test_an_answer_keeps_its_status_encoding_and_cookies(service):
    with service.open("/zipped") as response:
        assert response.status == 418
        assert response.headers.get_all("Set-Cookie") == ["a=1", "b=2"]
        assert gzip.decompress(response.read()) == b"tea"
    assert "cookie" not in service.echo()["headers"]


def test_the_start_of_an_answer_arrives_before_its_end_is_written(service):
    with service.open("/stream?until=read") as response:
        assert response.readline() == b"first\n"
        (service.signs / "read").touch()
        assert response.read() == b"second\n"


def test_an_answer_that_breaks_off_does_not_look_whole(service):
    with service.open("/stream?until=broken&break") as response:
        assert response.readline() == b"first\n"
        (service.signs / "broken").touch()
        with pytest.raises(http.client.IncompleteRead):
            response.read()


def test_the_job_learns_that_its_caller_has_left(service):
    (service.signs / "caller-left").unlink(missing_ok=True)
    with service.open("/stream?until=never") as response:
        assert response.readline() == b"first\n"
    until((service.signs / "caller-left").exists)


def test_many_open_streams_hold_up_no_other(service):
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(service.open, ["/stream?until=all-open"] * 120))
    (service.signs / "all-open").touch()
    assert {response.read() for response in responses} == {b"first\nsecond\n"}


@pytest.mark.parametrize(
    ("to", "expected"), [("/docs", "/{}/docs"), ("SELF/docs/", "/{}/docs/"), ("next", "next"), ("/{}/x", "/{}/x")]
)
def test_a_redirect_leads_back_through_the_gateway(service, to, expected):
    with service.open(f"/redirect?to={to.format(service.job_id)}") as response:
        assert (response.status, response.headers["Location"]) == (302, expected.format(service.job_id))


def test_a_reverse_proxys_prefix_is_kept(service):
    with service.open("/redirect?to=/docs", headers={"X-API-Key": service.key, "X-Forwarded-Prefix": "/gpu/"}) as reply:
        assert reply.headers["Location"] == f"/gpu/{service.job_id}/docs"


def test_websockets_pass_both_ways(service):
    async def talk():
        async with aiohttp.ClientSession() as session:
            with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
                await session.ws_connect(f"{service.url}/socket")
            options = {"headers": {"X-API-Key": service.key}, "protocols": ["quiet", "loud"]}
            async with session.ws_connect(f"{service.url}/socket", **options) as job:
                for send, data in [(job.send_str, "text"), (job.send_bytes, b"bytes"), (job.send_str, "bye")]:
                    await send(data)
                return job.protocol, [message.data async for message in job], job.close_code

    assert asyncio.run(talk()) == ("loud", ["TEXT", b"BYTES"], 4001)


def test_it_listens_on_loopback_only_and_its_key_is_private(service):
    home = service.cluster.home
    connections = psutil.Process(GatewayControl(home).pid()).net_connections()
    assert [found.laddr for found in connections if found.status == "LISTEN"] == [
        ("127.0.0.1", urlsplit(service.url).port)
    ]
    assert (home.gateway / "key.json").stat().st_mode & 0o077 == 0


def test_the_command_prints_the_url_and_the_key(service):
    assert service.cluster.command("tunnel", service.job_id).stdout == f"{service.url}\n"
    assert service.cluster.json("tunnel", service.job_id, "--key")["api_key"] == service.key
