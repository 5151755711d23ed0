import http.client
import json
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from cluster import Cluster
from cumulus.storage.home import Home


class Service:
    """A job that runs `echo_server.py`, and its URL."""

    def __init__(self, cluster, **options):
        self.cluster, self.signs = cluster, cluster.folder
        options = {"service_port": 0, "vram_gb": 2, "workload_type": "inference", **options}
        script = Path(__file__).with_name("echo_server.py")
        self.job_id = cluster.client.submit(script, args=[str(self.signs)], **options).job_id
        self.url = cluster.client.wait_for_tunnel(self.job_id, timeout=120)
        assert self.url, cluster.describe(self.job_id)
        self.key = cluster.client.api_key

    def open(self, path="/", method="GET", body=None, headers=None, job_id=None):
        """With the key, unless other headers are given. The path is sent exactly as it is."""
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)
        headers = {"X-API-Key": self.key} if headers is None else headers
        connection.request(method, f"/{job_id or self.job_id}{path}", body, {"Connection": "close", **headers})
        return connection.getresponse()

    def status(self, *arguments, **options):
        """None if nothing listens."""
        try:
            with self.open(*arguments, **options) as response:
                return response.status
        except ConnectionError:
            return None

    def echo(self, *arguments, **options):
        with self.open(*arguments, **options) as response:
            assert response.status == 200, response.read()
            return json.load(response)


@pytest.fixture
def serve(cluster):
    return lambda **options: Service(cluster, **options)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """One for all the tests that change nothing."""
    folder = tmp_path_factory.mktemp("service")
    cluster = Cluster(Home(folder / "home"), folder / "project")
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CUMULUS_AUTO_SYNC", "0")
            patch.delenv("CUMULUS_API_KEY", raising=False)
            started = Service(cluster)
        yield started
    finally:
        cluster.close()
