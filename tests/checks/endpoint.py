"""A local server that imitates an OpenAI-compatible endpoint, for the tests of the `assist` step."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

ANSWER = {"overview": "It swaps the terms.", "motivation": "Order matters.", "suspects": []}


class Endpoint(HTTPServer):
    """Replies to every POST with `status`, and with a chat completion whose content is `answer` as JSON."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.status = 200
        self.answer = ANSWER
        self.asked = []  # the path, the headers and the body of each request
        self.policy = f'assist = {{ url = "http://127.0.0.1:{self.server_port}/v1/", model = "small" }}\n'
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request_body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        server.asked.append((self.path, self.headers, request_body))
        body = json.dumps({"choices": [{"message": {"content": json.dumps(server.answer)}}]}).encode()
        self.send_response(server.status)
        self.send_header("Location", "/elsewhere")  # with a 3xx status, this is a redirect
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
