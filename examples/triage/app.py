"""Tools that sort an inbox of customers' letters. There is no planner: plan.yaml is the whole plan."""

import hashlib
import json
from datetime import date
from pathlib import Path

from pydantic import BaseModel

from planbus import App, ToolError

app = App("triage")

MAX_BYTES = 20_000


class Letter(BaseModel):
    name: str
    text: str


class Batch(BaseModel):
    id: str
    letters: list[Letter]
    #: By name, why a file was left out.
    unreadable: dict[str, str]


class Verdict(BaseModel):
    quote: str
    billing: bool


@app.tool(effect="read")
def fetch_new(inbox: Path, out: Path) -> Batch:
    """The letters that no report has covered yet."""
    if not inbox.is_dir():
        raise ToolError(f"There is no folder {inbox}.")
    sorted_before = {name for path in out.glob("*.json") for name in json.loads(path.read_bytes())}
    letters, unreadable = [], {}
    for path in sorted(inbox.iterdir()):
        if path.name in sorted_before or path.name.startswith(".") or not path.is_file():
            continue
        try:
            if path.stat().st_size > MAX_BYTES:
                raise ValueError(f"it has more than {MAX_BYTES:,} bytes")
            letters.append(Letter(name=path.name, text=path.read_text("utf-8-sig")))
        except UnicodeDecodeError:
            unreadable[path.name] = "it is not UTF-8 text"
        except (OSError, ValueError) as error:
            unreadable[path.name] = str(error)
    names = json.dumps([[letter.name for letter in letters], len(sorted_before)]).encode()
    return Batch(
        id=f"{date.today()}-{hashlib.sha256(names).hexdigest()[:6]}", letters=letters, unreadable=unreadable
    )


@app.tool(effect="write", idempotent=True)
def open_ticket(out: Path, letter: Letter) -> str:
    """File a letter for the billing desk. Returns the ticket's name."""
    (folder := out / "tickets").mkdir(parents=True, exist_ok=True)
    (ticket := folder / Path(letter.name).name).write_text(letter.text, "utf-8")
    return ticket.name


@app.tool(effect="write", idempotent=True)
def write_report(out: Path, batch: Batch, verdicts: list[Verdict | None]) -> str:
    """List the complaints, each with the line that shows it. Returns the report's path."""
    judged = list(zip(batch.letters, verdicts, strict=True))
    complaints = [_cited(letter, verdict.quote) for letter, verdict in judged if verdict and verdict.billing]
    left = batch.unreadable | {letter.name: "the model gave no verdict" for letter, it in judged if not it}
    lines = [
        f"Batch {batch.id}: {len(complaints)} of {len(judged)} letters complain about billing.",
        *complaints,
    ]
    lines += [f"{name!r} is left for the next batch: {why}." for name, why in left.items()]
    out.mkdir(parents=True, exist_ok=True)
    (report := out / f"{batch.id}.txt").write_text("\n".join(lines) + "\n", "utf-8")
    report.with_suffix(".json").write_text(json.dumps([letter.name for letter, it in judged if it]))
    return str(report)


def _cited(letter: Letter, quote: str) -> str:
    """The report has the letter's own words, so a quotation that the model made up never reaches it."""
    wanted, lines = _folded(quote).strip(".!?\"' "), letter.text.split("\n")
    at = _folded(letter.text).find(wanted) if wanted else -1
    if at < 0:
        return f"{letter.name}: the model's quotation is not in the letter, so read it whole."
    first, last = (
        next(n for n in range(len(lines)) if len(_folded("\n".join(lines[: n + 1]))) > place)
        for place in (at, at + len(wanted) - 1)
    )
    return f"{letter.name}:{first + 1}: {' '.join(line.strip() for line in lines[first : last + 1])}"


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())


@app.tool(effect="write", idempotent=True)
def remind(out: Path, batch: str, tickets: list[str]) -> str:
    """Tell the desk that a batch's tickets are overdue. Returns the reminder's path."""
    (reminder := out / f"{Path(batch).name}-overdue.txt").write_text("\n".join(tickets) + "\n", "utf-8")
    return str(reminder)
