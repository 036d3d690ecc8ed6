"""The chat behind a plain web handler: python web.py [PORT]

POST /TENANT/CHAT sends its body as a message, and streams the reply as lines of JSON.
GET gives the chat so far.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import planbus

# One for the whole process. The server's threads share it.
client = planbus.connect_sync()


class Chat(BaseHTTPRequestHandler):
    def thread(self) -> planbus.SyncThread:
        # A real site takes the tenant from its login.
        tenant, _, chat = self.path.strip("/").partition("/")
        return client.thread(f"{tenant}/{chat}", app="refunds", principal={"tenant": tenant})

    def do_GET(self) -> None:
        try:
            messages = self.thread().messages()
        except planbus.BadInput as error:
            return self.refuse(400, str(error))
        self.begin(200)
        for message in messages:
            self.line(role=message.role, text=message.content)

    def do_POST(self) -> None:
        try:
            if not 0 <= (size := int(self.headers.get("Content-Length", 0))) <= 100_000:
                return self.refuse(413, "The message is too long.")
            run = self.thread().send(self.rfile.read(size).decode(), id=self.headers.get("Idempotency-Key"))
        except (planbus.BadInput, ValueError) as error:
            return self.refuse(400, str(error))
        except (planbus.PlanbusError, TimeoutError):
            return self.refuse(503, "Please try again.")
        self.begin(200)
        # Events and approvals are for operators, so the customer gets neither.
        for chunk in run.stream():
            if chunk.kind in ("text", "reset"):
                self.line(kind=chunk.kind, text=chunk.text)
            elif chunk.question and chunk.question.kind == "clarification":
                return self.line(kind="text", text=chunk.text)
            elif chunk.question:
                self.line(kind="status", text="A colleague is checking this.")
        if run.result().reply is None:
            self.line(kind="text", text="Sorry, something went wrong.")

    def begin(self, status: int) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/x-ndjson")
        self.end_headers()

    def line(self, **fields: str) -> None:
        self.wfile.write(json.dumps(fields).encode() + b"\n")

    def refuse(self, status: int, text: str) -> None:
        self.begin(status)
        self.line(kind="error", text=text)


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8000), Chat)
    print(f"Listening on http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
