"""Servers for the tests, all on 127.0.0.1."""

import io
import json
import os
import signal
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import httpx
import numpy as np
import pytest
import torch
from PIL import Image


class Answer(NamedTuple):
    body: object = ""
    status: int = 200
    headers: tuple = ()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            self.server.seen.append((self.path, self.headers, self.body, time.monotonic()))
            self.number = len(self.server.seen)
            try:
                answer = self.server.respond(self)
            except Exception as error:
                answer = Answer({"error": str(error)}, 400)
        body, status, headers = answer if isinstance(answer, Answer) else Answer(answer)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in (("Content-Length", len(body)), *headers):
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST

    def json(self):
        return json.loads(self.body)

    def form(self):
        message = message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + self.body)
        return {
            part.get_param("name", header="Content-Disposition"): part.get_payload(decode=True)
            for part in message.get_payload()
        }

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """Clients hang up on purpose."""


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Starts a server that answers with `respond(request)`. It has a `url`, and keeps the requests it has `seen`."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    servers = []

    def start(respond):
        server = Server(("127.0.0.1", 0), Handler)
        server.respond, server.seen, server.lock = respond, [], threading.Lock()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def decoded(picture, formats=("PNG", "JPEG")):
    """An uploaded picture, as a batch of one."""
    return torch.from_numpy(np.array(Image.open(io.BytesIO(picture), formats=formats).convert("L")))[None, None] / 255


def top(model, pixels):
    return int(model(pixels).argmax())


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


@contextmanager
def running(command, ready, folder):
    """A server process, from when the URL `ready` answers."""
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, start_new_session=True)
    try:
        with httpx.Client(trust_env=False) as client:
            for _ in range(1200):
                assert process.poll() is None, (folder / "log").read_text()
                with suppress(httpx.TransportError):
                    if client.get(ready).is_success:
                        break
                time.sleep(0.25)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
