"""A server on 127.0.0.1 that answers in OpenAI's and Anthropic's formats from a script."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKENS = 150
"""Of each answer, with its prompt."""


@dataclass
class Turn:
    text: str = ""
    status: int = 200
    cut_off: bool = False
    raw: bytes | None = None
    hang: bool = False


def reply(code, idea="a change", tag="python"):
    return f"Idea: {idea}\n```{tag}\n{code}\n```\n"


class ChatServer(ThreadingHTTPServer):
    """The script has turns or texts, and its last is repeated."""

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests = list(script), []
        self.hanging, self.closing = threading.Event(), threading.Event()

    def url(self, provider="openai"):
        return f"http://127.0.0.1:{self.server_port}" + "/v1" * (provider == "openai")

    @property
    def prompts(self):
        return [request["messages"][-1]["content"] for request in self.requests]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        turn = server.script[min(len(server.requests), len(server.script) - 1)]
        turn = Turn(turn) if isinstance(turn, str) else turn
        server.requests.append(request | {"path": self.path, "headers": str(self.headers)})
        if turn.hang:
            server.hanging.set()
            server.closing.wait()
            return
        body = turn.raw if turn.raw is not None else json.dumps(self._answer(turn)).encode()
        with suppress(OSError):
            self.send_response(turn.status)
            for name, text in {
                "Content-Type": "application/json",
                "Content-Length": len(body),
                "Retry-After": 0,
            }.items():
                self.send_header(name, str(text))
            self.end_headers()
            self.wfile.write(body)

    def _answer(self, turn):
        if turn.status != 200:
            return {"type": "error", "error": {"type": "api_error", "message": turn.text}}
        if self.path.endswith("/messages"):
            return {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "", "signature": ""}, {"type": "text", "text": turn.text}],
                "stop_reason": "max_tokens" if turn.cut_off else "end_turn",
                "usage": {"input_tokens": TOKENS - 50, "output_tokens": 50},
            }
        message = {"role": "assistant", "content": turn.text}
        return {
            "choices": [{"index": 0, "message": message, "finish_reason": "length" if turn.cut_off else "stop"}],
            "usage": {"prompt_tokens": TOKENS - 50, "completion_tokens": 50},
        }

    def log_message(self, *_):
        pass


@contextmanager
def serving(*script):
    with ChatServer(script) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
