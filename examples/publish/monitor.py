"""Another team's app, with its own executor, which looks at the site from outside."""

import hashlib
from urllib.error import HTTPError
from urllib.request import urlopen

from planbus import App, Retry

app = App("monitor")


@app.tool(effect="read", timeout=30)
def confirm_live(url: str, sha256: str) -> bool:
    """Whether that URL serves exactly the page with that digest."""
    try:
        with urlopen(url, timeout=10) as response:
            return hashlib.file_digest(response, "sha256").hexdigest() == sha256
    except OSError as error:
        if isinstance(error, HTTPError) and error.code in (404, 410):
            return False
        raise Retry(f"cannot fetch {url}: {error}") from None
