import re

import httpx2
import pytest

from console.harness import TOKEN


def get(api, path, **headers):
    with httpx2.Client(trust_env=False, verify=False, timeout=60) as http:
        return http.get(api.link + path, headers=headers)


def test_every_route_needs_the_token(api):
    for path, operations in api.description["paths"].items():
        for method in operations:
            url = api.link + re.sub(r"{\w+}", "x", path[1:])
            for wrong in ("", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer é".encode()):
                response = api.http.request(method, url, headers={"Authorization": wrong})
                assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    assert get(api, f"api/v1/runs?token={TOKEN}").status_code == 401


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("localhost:9", None, 200),
        ("[::1]:9", "http://[::1]:9", 200),
        ("console.example", "https://console.example", 200),
        ("localhost:9", "https://console.example", 200),
        ("other.example", None, 403),
        ("other.example", "http://other.example", 403),
        ("localhost.other.example", None, 403),
        ("other.example@localhost", None, 403),
        ("localhost:9", "http://localhost:10", 403),
        ("localhost:9", "https://console.example:444", 403),
        ("localhost:9", "null", 403),
    ],
)
def test_other_hosts_and_origins_are_refused_even_with_the_token(api, host, origin, status):
    for path in ("", "api/v1/tools"):
        response = api.http.get(
            api.link + path, headers={"Host": host} | ({"Origin": origin} if origin else {})
        )
        assert response.status_code == status
        assert ("--allow-host" in response.text) == (status == 403)
        assert "access-control-allow-origin" not in response.headers


def test_only_the_pages_own_files_are_served_and_under_a_strict_policy(api):
    page = get(api, "")
    assert page.headers["content-type"] == "text/html; charset=utf-8"
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy and "http" not in policy
    assert get(api, "", **{"If-None-Match": page.headers["etag"]}).status_code == 304
    assert api.http.get(f"{api.link}vendor/%2e%2e/%2e%2e/web.py").status_code == 404
    assert api.http.get("v1/tools").headers["cache-control"] == "no-store"
