"""A stand-in for a competitor's API, made with timm alone: post a JPEG, get a label's name. It prints its URL."""

import io
import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Lock

import timm
import torch
from PIL import Image

folder, device, turn = Path(sys.argv[1]), "cuda" if torch.cuda.is_available() else "cpu", Lock()
model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval().to(device)
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
names = json.loads((folder / "config.json").read_bytes())["label_names"]


class Classify(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        photo = Image.open(io.BytesIO(self.rfile.read(int(self.headers["Content-Length"]))), formats=["JPEG"])
        with turn, torch.no_grad():
            label = int(model(transform(photo.convert("RGB"))[None].to(device)).argmax())
        reply = json.dumps({"label": names[label]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_: object) -> None:
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Classify)
print(f"http://127.0.0.1:{server.server_port}/classify", flush=True)
server.serve_forever()
