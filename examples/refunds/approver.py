"""One tenant's approver: TOKEN=… python approver.py MOST [URL]

It approves refunds of up to MOST dollars, and denies the others. Its token decides whose it sees.
"""

import json
import os
import sys
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

MOST = int(sys.argv[1])
API = (sys.argv[2] if sys.argv[2:] else "http://127.0.0.1:8420") + "/api/v1"
HEADERS = {"Authorization": f"Bearer {os.environ['TOKEN']}"}


def respond(question: dict) -> None:
    verdict, body = (
        ("approve", {}) if question["args"]["usd"] <= MOST else ("deny", {"reason": f"over {MOST} USD"})
    )
    path = f"runs/{quote(question['run_id'], safe='')}/questions/{question['id']}/{verdict}"
    try:
        urlopen(Request(f"{API}/{path}", json.dumps(body).encode(), HEADERS)).close()
    except HTTPError as error:
        # Somebody else has settled it, or the run was cancelled.
        print(error.read().decode(), file=sys.stderr)


with urlopen(Request(f"{API}/questions/events", headers=HEADERS)) as events:
    for line in events:
        if line.startswith(b"data:"):
            question = json.loads(line.removeprefix(b"data:"))
            if question.get("kind") == "approval" and question["tool"] == "refund":
                respond(question)
