"""An OpenAI-compatible endpoint that answers as it is told to."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

ANSWER = {"overview": "It swaps the terms.", "motivation": "Order matters.", "suspects": []}


class Endpoint(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.status, self.answer, self.asked = 200, ANSWER, []
        self.policy = f'assist = {{ url = "http://127.0.0.1:{self.server_port}/v1/", model = "small" }}\n'
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        server.asked.append((self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"])).decode()))
        body = json.dumps({"choices": [{"message": {"content": json.dumps(server.answer)}}]}).encode()
        self.send_response(server.status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
