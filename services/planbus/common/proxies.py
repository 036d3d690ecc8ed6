"""Which requests go through the proxy that the environment names. Requests to loopback never do."""

import ipaddress
import os
from urllib.parse import urlsplit

#: The HTTP statuses that may come from a proxy and not from the server.
PROXY_STATUSES = (403, 407, 502, 503, 504)


def proxy_variables(scheme: str = "") -> list[str]:
    """The proxy variables that are set, by precedence, for one scheme or else for all."""
    names = [f"{each}_proxy" for each in ((scheme, "all") if scheme else ("https", "http", "all"))]
    return [each for name in names for each in (name, name.upper()) if os.environ.get(each)]


def must_bypass_proxy(url: str) -> bool:
    """HTTP libraries send even loopback to a proxy, which would look for the server on its own machine."""
    if not proxy_variables():
        return False
    host = (urlsplit(url).hostname or "").rstrip(".")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return f".{host}".endswith(".localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def proxy_note(url: str) -> str:
    """Advice for a failure that the proxy may have caused. It omits the URL, which may hold a login."""
    parts = urlsplit(url)
    if not (variables := proxy_variables(parts.scheme)) or must_bypass_proxy(url):
        return ""
    # Slow to import, and only a failure needs it.
    from urllib.request import proxy_bypass

    if not parts.hostname or proxy_bypass(parts.netloc.rpartition("@")[2]):
        return ""
    return f" Requests go through the proxy in {variables[0]}. Check it, or add {parts.hostname} to NO_PROXY."


def unusable_proxy(error: BaseException) -> str | None:
    """Why an HTTP client could not be made, if a proxy is the cause. A client sets up every proxy."""
    if "proxy" not in str(error).lower():
        return None
    for name in proxy_variables():
        scheme, found, _ = os.environ[name].lower().partition("://")
        if isinstance(error, ImportError) and scheme.startswith("socks"):
            return f"{name} names a SOCKS proxy. Unset it, or run: pip install socksio"
        if found and scheme not in ("http", "https", "socks5", "socks5h"):
            return f"{name} names a kind of proxy that cannot be used. Start it with http:// or socks5://"
    return None
