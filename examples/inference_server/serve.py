"""Streams characters from an untrained recurrent network. Any HTTP server, such as vLLM's, can take its place."""

import json
import os
import string
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from torch import nn

LETTERS = string.ascii_lowercase

device = "cuda" if torch.cuda.is_available() else "cpu"
cell, head = nn.GRUCell(len(LETTERS), 32).to(device), nn.Linear(32, len(LETTERS)).to(device)


@torch.inference_mode()
def generate(count):
    scores, memory = torch.zeros(len(LETTERS), device=device), None
    for _ in range(count):
        memory = cell(scores.softmax(0), memory)
        scores = head(memory)
        yield LETTERS[scores.softmax(0).multinomial(1).item()]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for letter in generate(request["letters"]):
            self.wfile.write(f"data: {letter}\n\n".encode())


ThreadingHTTPServer(("127.0.0.1", int(os.environ["CUMULUS_SERVICE_PORT"])), Handler).serve_forever()
