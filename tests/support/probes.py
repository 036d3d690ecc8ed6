"""Asks a service's health endpoints."""

import urllib.error
import urllib.request


def probe(address, path):
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}/{path}")
    except urllib.error.HTTPError as error:
        reply = error
    except OSError:
        return None
    with reply:
        return reply.status, reply.read().decode().strip()
