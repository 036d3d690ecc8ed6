"""Tools that publish a post on a static site. There is no planner: plan.yaml is the whole plan."""

import hashlib
import html
import json
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

from pydantic import BaseModel, Field

from planbus import App, ToolError

app = App("publish")

# A bare file name, so that a page cannot leave the site's folder.
PageName = Annotated[str, Field(pattern=r"^[^/\\]+\.html$")]


class Page(BaseModel):
    name: PageName
    link: str
    title: str
    html: str
    sha256: str


@app.tool(effect="read")
def render(post: Path) -> Page:
    """Make a page of a text file. Its first paragraph is the title."""
    try:
        text = post.read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise ToolError(f"cannot read the post: {error}") from None
    name = f"{post.stem}.html"
    if not text or name == "index.html":
        raise ToolError(f'{post} cannot be a post: it needs a title, and a name other than "index"')
    title, *paragraphs = (" ".join(part.split()) for part in text.split("\n\n") if part.strip())
    page = _document(title, [f"<p>{html.escape(paragraph)}</p>" for paragraph in paragraphs])
    digest = hashlib.sha256(page.encode()).hexdigest()
    return Page(name=name, link=quote(name), title=title, html=page, sha256=digest)


@app.tool(effect="read")
def read_page(site: Path, name: PageName) -> str | None:
    """What the site has under that name now, if anything."""
    return (site / name).read_bytes().decode() if (site / name).exists() else None


@app.tool(effect="write", idempotent=True)
def put_page(site: Path, name: PageName, content: str | None) -> None:
    """Put a page on the site, or with no content take it down."""
    if content is None:
        (site / name).unlink(missing_ok=True)
    else:
        site.mkdir(parents=True, exist_ok=True)
        (site / name).write_bytes(content.encode())


@app.tool(effect="write", idempotent=True)
def rebuild_index(site: Path) -> int:
    """Link every page from index.html, and return how many there are."""
    pages = sorted(page for page in site.glob("*.html") if page.name != "index.html")
    links = [f'<p><a href="{quote(page.name)}">{html.escape(page.stem)}</a></p>' for page in pages]
    (site / "index.html").write_bytes(_document("Posts", links).encode())
    return len(pages)


@app.tool(effect="irreversible")
def announce(site: Path, title: str, url: str, confirmed: bool | None) -> None:
    """Add a line to the feed that subscribers follow. `confirmed` is null if nobody could look."""
    with (site / "feed.jsonl").open("a") as feed:
        print(json.dumps({"title": title, "url": url, "confirmed": confirmed}), file=feed)


def _document(title: str, body: list[str]) -> str:
    title = html.escape(title)
    head = ["<!doctype html>", '<meta charset="utf-8">', f"<title>{title}</title>", f"<h1>{title}</h1>"]
    return "\n".join([*head, *body, ""])
