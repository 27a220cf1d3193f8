import asyncio
import json
import mimetypes
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from image_generation import list_files_and_labels, write_image_dataset
from PIL import Image
from serving import MULTIPART_HEADERS, start_server

from handful import load
from handful.serve.app import create_app
from handful.serve.middleware import MAX_UPLOAD_BYTES, SecurityMiddleware


@pytest.fixture(scope="module")
def server(shared_model_file, tmp_path_factory):
    with start_server(
        tmp_path_factory.mktemp("server"), shared_model_file, "--allow-host", "Lab.test"
    ) as running_server:
        yield running_server


@pytest.fixture
def red_image(test_directory):
    return test_directory / "red" / "1-0.png"


def test_script_media_type_ignores_system_registry(monkeypatch):
    mimetypes.init()
    monkeypatch.setitem(mimetypes._db.types_map[True], ".js", "text/plain")
    scope, messages = {"type": "http", "method": "GET", "path": "/page.js", "headers": []}, []

    async def send_message(message):
        messages.append(message)

    with ThreadPoolExecutor(1) as executor:  # Playwright may hold this thread's event loop.
        executor.submit(
            asyncio.run, create_app(None, None)(scope, asyncio.Event().wait, send_message)
        ).result()
    assert dict(messages[0]["headers"])[b"content-type"] == b"text/javascript; charset=utf-8"


def test_concurrent_requests_match_predict_command(server, cli, model_file, test_directory, tmp_path):
    (tmp_path / "bad.png").write_text("not an image")
    files = [*list_files_and_labels(test_directory)[0], tmp_path / "bad.png"]
    rows = [
        json.loads(line)
        for line in cli("predict", model_file, *files, "--format", "jsonl").stdout.splitlines()
    ]
    expected = [
        (400, {"error": f"bad.png: {row['error']}"}) if "error" in row else (200, row | {"path": file.name})
        for file, row in zip(files, rows, strict=True)
    ]
    with ThreadPoolExecutor(16) as executor:
        assert (
            list(executor.map(lambda file: server.upload_files("/predict", file), files * 8)) == expected * 8
        )
    assert server.send_request("POST", "/predict", files[0].read_bytes()) == (
        200,
        rows[0] | {"path": "upload"},
    )
    assert server.send_request("GET", "/health")[1]["ready"]


def test_invalid_request_returns_error_and_preserves_state(server, red_image, tmp_path):
    (truncated := tmp_path / "truncated.png").write_bytes(red_image.read_bytes()[:200])
    Image.new("1", (13_000, 13_000)).save(oversized := tmp_path / "oversized.png")
    initial_state = server.send_request("GET", "/classes")
    for (status, body), expected_status, reason in [
        (server.send_request("POST", "/predict", b""), 400, "empty"),
        (server.send_request("POST", "/predict", b'{"image": 1}'), 400, "not an image"),
        (server.upload_files("/predict", truncated), 400, "truncated.png: damaged"),
        (server.upload_files("/explain", oversized), 400, "megapixels"),
        (server.upload_files("/predict", red_image, red_image), 400, "one image"),
        (server.upload_files("/predict"), 400, "no file"),
        (server.send_request("POST", "/predict", b"invalid", **MULTIPART_HEADERS), 400, "multipart"),
        (server.send_request("POST", "/predict", b"", Content_Type="multipart/form-data"), 400, "boundary"),
        (server.send_request("POST", "/predict", None, Content_Length=MAX_UPLOAD_BYTES + 1), 413, "64 MiB"),
        (server.send_request("POST", "/predict", iter([bytes(2**20)] * 64 + [b"x"])), 413, "64 MiB"),
        (server.upload_files("/examples?label=red", red_image, truncated), 400, "truncated.png"),
        (server.upload_files("/examples", red_image), 400, "needs a name"),
        (server.send_request("DELETE", "/examples?label=pink"), 400, "no such class"),
        (server.send_request("GET", "/predict"), 405, "Method"),
        (server.send_request("GET", "/../pyproject.toml"), 404, "Not Found"),
    ]:
        assert (status, reason in body["error"]) == (expected_status, True), body
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999\r\n\r\nhalf")
    assert server.send_request("GET", "/classes") == initial_state
    assert server.upload_files("/predict", red_image)[1]["label"] == "red"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1", "Sec_Fetch_Site": "same-origin"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "lab.TEST"}, 200),
        ({"Host": "other.test"}, 403),
        ({"Host": "localhost.other.test"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec_Fetch_Site": "cross-site", "Sec_Fetch_Dest": "document"}, 403),
        ({"Sec_Fetch_Site": "same-site"}, 403),
    ],
)
def test_only_same_origin_and_allowed_hosts_are_accepted(server, red_image, headers, status):
    assert server.send_request("POST", "/predict", red_image.read_bytes(), **headers)[0] == status
    assert server.send_request("GET", "/model", **headers)[0] == status


def test_public_server_accepts_addresses_but_not_names():
    is_allowed_host = SecurityMiddleware(None, is_public=True).is_allowed_host
    assert (is_allowed_host("192.0.2.1:80"), is_allowed_host("other.test")) == (True, False)


def test_changes_are_saved_to_new_file_on_shutdown(model_file, red_image, tmp_path):
    original_bytes = model_file.read_bytes()
    existing_file = shutil.copy(model_file, tmp_path / "model-edited.safetensors")
    white_images = sorted(write_image_dataset(tmp_path / "more", {"white": 2}).glob("*/*"))
    with start_server(tmp_path, model_file) as server:
        assert server.upload_files("/examples?label=bl%C3%A1nco", *white_images, red_image) == (
            200,
            {"added": 3},
        )
        assert server.upload_files("/examples?label=bl%C3%A1nco", *white_images) == (200, {"added": 0})
        moved = [{"name": red_image.name, "from": "blánco"}]
        assert server.upload_files("/examples?label=red", red_image) == (200, {"added": 1, "moved": moved})
        assert server.send_request("DELETE", "/examples?label=green")[0] == 204
        server.process.terminate()
        stdout, stderr = server.process.communicate(timeout=60)
    assert (server.process.returncode, stderr, "model-edited-2.safetensors" in stdout) == (0, "", True)
    assert load(tmp_path / "model-edited-2.safetensors").summary_.counts == {"blue": 5, "blánco": 2, "red": 6}
    assert model_file.read_bytes() == existing_file.read_bytes() == original_bytes


def test_port_in_use_exits_with_status_2(server, cli, model_file):
    result = cli("serve", model_file, "--port", server.port)
    assert (result.status, "Try another --port" in result.stderr) == (2, True)
