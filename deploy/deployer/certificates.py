"""An authority for one deployment, and the certificate that its NATS nodes share."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_AUTHORITY_DAYS, _NODE_DAYS, _RENEW_DAYS = 3650, 730, 365
_PEM = serialization.Encoding.PEM

#: A certificate and its key, in PEM.
Pair = tuple[bytes, bytes]


def new_authority() -> Pair:
    key = ec.generate_private_key(ec.SECP256R1())
    signs_only = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    draft = _draft("planbus authority", key, _AUTHORITY_DAYS).issuer_name(_name("planbus authority"))
    draft = draft.add_extension(x509.BasicConstraints(True, 0), True).add_extension(signs_only, True)
    return _pem(draft.sign(key, hashes.SHA256()), key)


def new_certificate(authority: Pair, hosts: list[str]) -> Pair:
    issuer, key = x509.load_pem_x509_certificate(authority[0]), ec.generate_private_key(ec.SECP256R1())
    signer = serialization.load_pem_private_key(authority[1], None)
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    draft = _draft("planbus node", key, _NODE_DAYS).issuer_name(issuer.subject)
    for extension in (
        _names(hosts),
        # A node is also the client of its peers.
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ):
        draft = draft.add_extension(extension, False)
    return _pem(draft.sign(signer, hashes.SHA256()), key)


def is_current(certificate: bytes, hosts: list[str]) -> bool:
    """Whether it names just these hosts, and is not yet due for renewal."""
    read = x509.load_pem_x509_certificate(certificate)
    names = read.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return names == _names(hosts) and read.not_valid_after_utc > datetime.now(UTC) + timedelta(_RENEW_DAYS)


def _draft(subject: str, key: ec.EllipticCurvePrivateKey, days: int) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(_name(subject))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(1))
        .not_valid_after(now + timedelta(days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _names(hosts: list[str]) -> x509.SubjectAlternativeName:
    loopback = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    return x509.SubjectAlternativeName([loopback, *map(x509.DNSName, ["localhost", *hosts])])


def _pem(certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey) -> Pair:
    private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(_PEM), private
