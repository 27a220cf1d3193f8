"""A `handful serve` process on a free loopback port."""

import http.client
import json
import re
from contextlib import closing, contextmanager
from dataclasses import dataclass
from subprocess import Popen

from processes import start_process

MULTIPART_HEADERS = {"Content_Type": "multipart/form-data; boundary=boundary"}


@dataclass
class Server:
    process: Popen
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/"

    def send_request(self, method, path, body=None, **headers):
        """Return the status code, and the body, which is parsed if it is JSON."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            content = response.read()
        is_json = "json" in response.headers.get("content-type", "")
        return response.status, json.loads(content) if is_json else content

    def upload_files(self, path, *files):
        header = b'--boundary\r\nContent-Disposition: form-data; name="file"; filename="%s"\r\n\r\n'
        parts = [header % file.name.encode() + file.read_bytes() + b"\r\n" for file in files]
        return self.send_request("POST", path, b"".join(parts) + b"--boundary--\r\n", **MULTIPART_HEADERS)


@contextmanager
def start_server(working_directory, *arguments):
    with start_process("serve", "--port", 0, *arguments, cwd=working_directory) as process:
        try:
            match = re.search(r"http://127\.0\.0\.1:(\d+)/", process.stdout.readline())
            assert match, process.stderr.read()
            yield Server(process, int(match[1]))
        finally:
            process.kill()
