"""JWTs of a mock issuer on loopback."""

import asyncio
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from console.harness import TOKEN, Api, at, link_of, step
from console.tenants import bearing, unique
from planbus.common.config import parse_strict
from planbus.console import jwts, settings
from planbus.console.issuer import Issuer
from planbus.gateways.callers import Unauthorized
from planbus_schemas.errors import BadInput, NotGranted, Unreachable
from planbus_schemas.messages import WorldKeys
from support.services import eventually

SECRET = "a shared secret that is long enough for any HMAC"


class MockIssuer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/realm"
        self.discovery = {"issuer": self.url, "jwks_uri": f"{self.url}/keys"}
        self.keys, self.fetches, self.is_down, self.gate = {}, 0, False, threading.Event()
        self.gate.set()
        self.add("k1")

    def add(self, kid, key=None, algorithm="ES256"):
        self.keys[kid] = key or ec.generate_private_key(ec.SECP256R1()), algorithm

    def published(self):
        for kid, (key, name) in self.keys.items():
            public = key if isinstance(key, str) else key.public_key()
            yield jwt.get_algorithm_by_name(name).to_jwk(public, as_dict=True) | {"kid": kid, "alg": name}

    def sign(self, kid="k1", key=None, **changes):
        claims = {"iss": self.url, "aud": "planbus", "exp": time.time() + 600}
        claims |= {"sub": "ada", "roles": ["client"], "tenant": "acme"} | changes
        present = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode(present, *(key or self.keys[kid]), {"kid": kid})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        issuer, is_discovery = self.server, self.path == "/realm/.well-known/openid-configuration"
        issuer.fetches += is_discovery
        issuer.gate.wait(30)
        self.send_response(503 if issuer.is_down else 200)
        self.end_headers()
        self.wfile.write(
            json.dumps(issuer.discovery if is_discovery else {"keys": [*issuer.published()]}).encode()
        )

    def log_message(self, *_):
        pass


@pytest.fixture
def issuer():
    with MockIssuer() as server:
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield server
        server.gate.set()
        server.shutdown()


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def described(url="https://login.example", **fields):
    return parse_strict(Issuer, {"issuer": url, "audience": "planbus", **fields}, "issuer.yaml")


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def verify(issuer, clock):
    return jwts.JwtVerifier(described(issuer.url), clock).identity_of


async def test_a_jwt_gives_an_identity(issuer, verify):
    issuer.add("rsa", rsa.generate_private_key(65537, 2048), "RS256")
    for kid in "k1", "rsa":
        identity = await verify(issuer.sign(kid, aud=["other", "planbus"]))
        assert (identity.roles, identity.principal) == (("client",), {"tenant": "acme", "user": "ada"})
    assert (identity.world, issuer.fetches) == (WorldKeys(), 1)


@pytest.mark.parametrize(
    "claims",
    [
        *({name: None} for name in ("iss", "aud", "exp")),
        {"iss": "https://other.example"},
        {"aud": "another-service"},
        {"exp": 1_000_000_000},
        {"exp": float("inf")},
        {"exp": float("nan")},
        {"exp": "soon"},
        {"nbf": 9_000_000_000},
    ],
    ids=str,
)
async def test_the_issuer_the_audience_and_the_expiry_are_required(issuer, verify, claims):
    with pytest.raises(Unauthorized):
        await verify(issuer.sign(**claims))


@pytest.mark.filterwarnings("ignore:The RSA key")
async def test_only_the_issuers_own_asymmetric_keys_sign(issuer, verify):
    issuer.add("shared", SECRET, "HS256")
    issuer.add("weak", rsa.generate_private_key(65537, 1024), "RS256")
    for token in (
        issuer.sign("shared"),
        issuer.sign("weak"),
        issuer.sign(key=(SECRET, "HS256")),
        issuer.sign(key=(None, "none")),
        issuer.sign(key=(ec.generate_private_key(ec.SECP256R1()), "ES256")),
        issuer.sign(key=issuer.keys["weak"]),
        "not.a.jwt",
        "..",
    ):
        with pytest.raises(Unauthorized):
            await verify(token)
    assert await verify(issuer.sign())


async def test_keys_rotate_and_unknown_ids_cause_no_storm(issuer, verify, clock):
    old = issuer.sign()
    unknown = [issuer.sign(f"x{number}", issuer.keys["k1"]) for number in range(50)]
    for fetches in 1, 2:
        results = await asyncio.gather(*map(verify, unknown), return_exceptions=True)
        assert ({type(each) for each in results}, issuer.fetches) == ({Unauthorized}, fetches)
        clock.now += jwts.PAUSE_SECONDS
    issuer.add("k2")
    assert await verify(issuer.sign("k2")) and await verify(old)
    del issuer.keys["k1"]
    clock.now += jwts.FRESH_SECONDS
    with pytest.raises(Unauthorized, match="no key"):
        async with asyncio.timeout(30):
            while await verify(old):
                await asyncio.sleep(0.01)
    assert issuer.fetches == 4


async def test_known_keys_outlast_a_slow_or_failing_issuer_but_not_for_ever(issuer, verify, clock, caplog):
    await verify(token := issuer.sign())
    issuer.gate.clear()
    clock.now, issuer.is_down = jwts.FRESH_SECONDS, True
    waiting = asyncio.create_task(verify(issuer.sign("new", issuer.keys["k1"])))
    await eventually(lambda: issuer.fetches == 2)
    assert await verify(token) and not waiting.done()
    issuer.gate.set()
    with pytest.raises(Unauthorized):
        await waiting
    clock.now = jwts.USABLE_SECONDS
    for _ in range(5):
        with pytest.raises(Unreachable):
            await verify(token)
    assert issuer.fetches == 3 and "503" in caplog.text
    clock.now, issuer.is_down = clock.now + jwts.PAUSE_SECONDS, False
    assert await verify(token)


async def test_a_discovery_that_names_another_issuer_is_not_believed(issuer, verify, caplog):
    issuer.discovery["issuer"] += "/"
    with pytest.raises(Unreachable):
        await verify(issuer.sign())
    assert "calls itself" in caplog.text


CLAIMS = {"sub": "ada", "exp": 1, "roles": ["client", "staff"], "tenant": "acme"}


@pytest.mark.parametrize(
    "changes",
    [
        *({"roles": each} for each in (None, [], ["staff"], {"admin": True}, [["admin"]])),
        *({"tenant": each} for each in (None, "", "*", "a/b", ["acme"], True, {})),
        *({"sub": each} for each in (None, "", "a\nb")),
    ],
    ids=str,
)
def test_a_jwt_with_no_role_name_or_tenant_may_do_nothing(changes):
    with pytest.raises(NotGranted):
        described().identity_of(CLAIMS | changes)


def test_only_a_role_that_the_operator_names_reaches_every_tenant():
    identity_of = described(all_tenants=["staff"]).identity_of
    everyone = identity_of(CLAIMS | {"tenant": None})
    assert (everyone.tenant, everyone.world, identity_of(CLAIMS).tenant) == (None, None, "acme")
    for changes in {"tenant": None, "roles": ["admin"]}, {"tenant": ""}:
        with pytest.raises(NotGranted):
            identity_of(CLAIMS | changes)


def test_the_operator_says_which_claims_mean_what():
    claims = {"name": "email", "roles": "realm.roles", "tenant": "https://a.example/org", "apps": "apps"}
    issuer = described(
        claims=claims | {"principal": {"tier": "plan", "absent": "absent"}},
        roles={"finance": ["approver", "client"]},
        apps=["shop", "desk"],
        goals_only=True,
        world={"read": ["prices/*"], "write": ["tenants/{tenant}/*"]},
    )
    given = {"email": "ada@a.example", "realm": {"roles": "finance admin"}, "https://a.example/org": 42}
    identity = issuer.identity_of(given | {"exp": 1, "plan": "gold", "apps": ["shop", "billing"]})
    assert (identity.roles, identity.apps, identity.goals_only) == (("client", "approver"), ("shop",), True)
    assert identity.principal == {"tenant": "42", "user": "ada@a.example", "tier": "gold"}
    assert identity.world == WorldKeys(("prices/*",), ("tenants/42/*",))
    assert issuer.identity_of(given | {"exp": 1}).apps == ()


@pytest.mark.parametrize(
    ("text", "saying"),
    [
        ("{issuer: 'http://login.example', audience: a}", "https"),
        ("{issuer: 'file:///keys', audience: a}", "https"),
        ("{issuer: 'https://login.example'}", "audience: this key is missing"),
        ("{issuer: 'https://login.example', audience: a, roles: {a: [root]}}", "'observer'"),
        ("{issuer: 'https://login.example', audience: a, claims: {tenat: org}}", 'Did you mean "tenant"'),
        ("{issuer: 'https://login.example', audience: a, claims: {principal: {user: a}}}", "Leave them out"),
    ],
)
def test_a_bad_description_stops_the_console(tmp_path, monkeypatch, text, saying):
    (file := tmp_path / "issuer.yaml").write_text(text)
    monkeypatch.setenv("PLANBUS_CONSOLE_ISSUER", str(file))
    with pytest.raises(BadInput, match=saying):
        settings.settings_for("127.0.0.1:0", [])


def test_a_console_with_no_issuer_takes_no_jwt(api, issuer):
    bearing(api, issuer.sign(roles=["admin"])).get("v1/me", 401)
    assert issuer.fetches == 0


@pytest.mark.slow
def test_a_console_takes_its_issuers_jwts(api, issuer, services, tmp_path):
    (file := tmp_path / "issuer.json").write_text(json.dumps({"issuer": issuer.url, "audience": "planbus"}))
    env = {"PLANBUS_CONSOLE_TOKEN": TOKEN, "PLANBUS_CONSOLE_ISSUER": str(file)}
    own = Api(link_of(services.spawn("console", *api.place, "--listen", "127.0.0.1:0", env=env)))
    tenant = unique("acme")
    ada = bearing(own, issuer.sign(tenant=tenant))
    question = ada.asked(run := ada.start(step("pay", "send")))
    ada.post(f"{question}/approve", 403)
    bearing(own, issuer.sign(tenant="globex", roles=["admin"])).get(at(run), 404)
    for lacking in "roles", "tenant":
        assert lacking in bearing(own, issuer.sign(**{lacking: None})).get("v1/me", 403)
    assert "expired" in bearing(own, issuer.sign(exp=time.time() - 2)).get("v1/me", 401)
    brief = bearing(own, issuer.sign(tenant=tenant, exp=time.time() + 2))
    assert "event: refusal" in brief.http.get(f"{at(run)}/events").text
    bearing(own, issuer.sign(sub="bob", tenant=tenant, roles=["approver"])).post(f"{question}/approve", 204)
    assert ada.get(question.replace("v1/", "page/"))["closed"]["by"] == "bob"
