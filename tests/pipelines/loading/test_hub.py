"""huggingface_hub's own client, against a stand-in for the hub on loopback."""

import hashlib
import http.server
import threading
import types

import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

from keras_models.base.errors import InputError
from pipelines.loading.hub import Published
from support import published

OPTIONAL = "preprocessor_config.json"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        hub.asked.append(name)
        if hub.faults.get(name) == "silence":
            hub.done.wait(5)
            return b""
        exists = (hub.folder / name).is_file()
        content = (hub.folder / name).read_bytes() if exists else b""
        self.send_response(hub.faults.get(name, 200 if exists else 404))
        headers = {"X-Repo-Commit": "c" * 40, "Content-Length": len(content)}
        headers["ETag"] = hashlib.sha256(content).hexdigest()
        if not exists:
            headers["X-Error-Code"] = "EntryNotFound"
        if name.endswith(".safetensors"):
            headers |= {"X-Xet-Hash": "e" * 64, "X-Xet-Refresh-Route": f"{hub.address}/token"}
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder = published.write(tmp_path / "vit", "vit")
    server.asked, server.faults, server.done = [], {}, threading.Event()
    server.address = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": server.address,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for setting in settings.items():
        monkeypatch.setattr(constants, *setting)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    _http.close_session()
    clock = types.SimpleNamespace(**{**vars(_http.time), "sleep": lambda _: None})
    monkeypatch.setattr(_http, "time", clock)  # between retries

    def transfer(incomplete_path, **_):
        """Stands in for Xet's transfer only. The client itself lays out the cache."""
        incomplete_path.write_bytes((server.folder / "model.safetensors").read_bytes())

    monkeypatch.setattr(file_download, "xet_get", transfer)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.done.set()
    server.shutdown()
    server.server_close()
    _http.close_session()


def test_weights_in_xet_storage_are_checked_against_their_sha256(hub, tmp_path):
    content = (hub.folder / "model.safetensors").read_bytes()
    assert Published("hf:my/vit").weights()[1] == hashlib.sha256(content).hexdigest()

    shared = tmp_path / "cache" / "blobs" / "ee" / ("e" * 64)
    shared.chmod(0o644)
    shared.write_bytes(content[:-4] + bytes(4))
    with pytest.raises(InputError, match=f"is damaged. Remove {shared}"):
        Published("hf:my/vit").weights()
    shared.unlink()
    assert Published("hf:my/vit").weights()[1] == hashlib.sha256(content).hexdigest()


def test_an_absent_file_is_asked_for_once(hub):
    (hub.folder / OPTIONAL).unlink(missing_ok=True)
    first = Published("hf:my/vit").architecture
    hub.asked.clear()
    assert Published("hf:my/vit").architecture == first
    assert hub.asked == []


@pytest.mark.parametrize(
    ("fault", "message"),
    [(429, "limits requests"), (503, "with 503"), (401, "HF_TOKEN"), ("silence", "timed out")],
)
def test_a_failure_is_not_taken_for_an_absent_file(fault, message, hub, monkeypatch):
    (hub.folder / OPTIONAL).write_text('{"image_mean": [0.1, 0.2, 0.3]}')
    hub.faults["config.json"] = hub.faults[OPTIONAL] = fault
    if fault == "silence":
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
        monkeypatch.setattr(file_download, "_ETAG_RETRY_TIMEOUT", 0.05)
    for name in ("config.json", OPTIONAL):
        with pytest.raises(InputError, match=f"Can't download {name} for hf:my/vit.*{message}"):
            _ = Published("hf:my/vit").architecture
        monkeypatch.setattr(file_download, "_ETAG_RETRY_TIMEOUT", 0.3 if fault == "silence" else 9)
        del hub.faults[name]
    assert Published("hf:my/vit").architecture["mean"] == [0.1, 0.2, 0.3]
