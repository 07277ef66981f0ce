"""As much of the Hugging Face Hub as a download needs, on loopback, with one model."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

MODEL_ID = "owner/model"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves glm5-mini as `MODEL_ID`, to a client with an empty cache.

    The client reads its environment only once, so its settings are patched directly.
    """
    server = MockHub(Path(__file__).parent / "reference" / "glm5-mini")
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.stop()


class MockHub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.serve(folder)
        self.commit = "c0" * 20
        self.claimed_sizes = {}
        self.requests = []
        self.downloads = []  # Of whole files.
        self.partial_downloads = []
        self.honours_ranges = True
        self.ranges_to_break_off = 0
        self.info_has_sizes = True
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @property
    def shard_downloads(self):
        return sorted(name for name in self.downloads if name.endswith(".safetensors"))

    def environment(self, home):
        """For a client in another process, whose cache is under `home`."""
        inherited = {name: value for name, value in os.environ.items() if "HF_" not in name}
        return inherited | {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }

    def serve(self, folder):
        self.files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path
        hub.requests.append(path)
        sizes = {name: len(data) for name, data in hub.files.items()} | hub.claimed_sizes
        if path.startswith(f"/api/models/{MODEL_ID}/tree/"):
            entries = [
                {"type": "file", "path": n, "size": s, "oid": _oid(hub.files[n])}
                for n, s in sizes.items()
            ]
            self._reply(json.dumps(entries).encode())
        elif path.startswith(f"/api/models/{MODEL_ID}"):
            siblings = [
                {"rfilename": name, "size": size if hub.info_has_sizes else None}
                for name, size in sizes.items()
            ]
            self._reply(
                json.dumps({"id": MODEL_ID, "sha": hub.commit, "siblings": siblings}).encode()
            )
        elif (
            path.startswith(f"/{MODEL_ID}/resolve/")
            and (name := path.rpartition("/")[2]) in hub.files
        ):
            self._send_file(name)
        else:
            self._reply(b"", 404)

    def _send_file(self, name):
        hub = self.server
        byte_range = re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", ""))
        if self.command == "GET":
            (hub.partial_downloads if byte_range else hub.downloads).append(name)
        if byte_range and hub.ranges_to_break_off:
            hub.ranges_to_break_off -= 1
            self._reply(hub.files[name], most_bytes=500)
        elif byte_range and hub.honours_ranges:
            self._reply(hub.files[name][: int(byte_range[1]) + 1], 206)
        else:
            self._reply(hub.files[name])

    do_HEAD = do_GET

    def _reply(self, body, status=200, most_bytes=None):
        self.send_response(status)
        headers = {
            "Content-Length": len(body),
            "ETag": f'"{_oid(body)}"',
            "X-Repo-Commit": self.server.commit,
        }
        for name, value in (
            headers | ({"X-Error-Code": "RepoNotFound"} if status == 404 else {})
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[:most_bytes] * (self.command == "GET"))

    def log_message(self, *_):
        pass


def _oid(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
