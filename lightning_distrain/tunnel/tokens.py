"""The job's shared token, and the TLS settings with which only its holders can connect to each other."""

import hashlib
import os
import secrets
import ssl
import tempfile
from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from lightning_distrain.errors import ConfigurationError

VARIABLE = "DISTRAIN_TOKEN"
HOW_TO_MAKE = f"Make a token with `distrain token`, and set {VARIABLE} to it on every host."
_SHORTEST, _LONGEST, _FEWEST_DIFFERENT = 32, 1024, 10


def new() -> str:
    return secrets.token_hex(24)


def missing_for(address: str, port: int) -> str:
    """Return what to tell a user who has reached a job with a token, and has set none."""
    return f"The job at {address}, port {port}, has a token. Set {VARIABLE} to it here too."


def from_environment() -> str | None:
    """Return the token, or None if its variable is not set. Raise if it is empty or easy to guess."""
    if VARIABLE not in os.environ:
        return None
    token = os.environ[VARIABLE].strip().removeprefix("\ufeff")
    if not token:
        problem = "is empty"
    elif not _SHORTEST <= len(token) <= _LONGEST:
        problem = f"has {len(token)} characters, and needs {_SHORTEST} to {_LONGEST}"
    elif len(set(token)) < _FEWEST_DIFFERENT or token in (token * 2)[1:-1]:
        problem = "repeats itself, so it could be guessed"
    else:
        return token
    raise ConfigurationError(f"{VARIABLE} {problem}. {HOW_TO_MAKE}", on_all_workers=True)


def tls_contexts(token: str) -> tuple[ssl.SSLContext, ssl.SSLContext]:
    """Return a client's and a server's context. Each shows a certificate made from the token, and trusts no other."""
    # Anyone who connects sees the public key, so scrypt makes each guess at the token expensive.
    seed = hashlib.scrypt(os.fsencode(token), salt=b"lightning_distrain tunnel", n=1 << 14, r=8, p=1, dklen=32)
    key, password = Ed25519PrivateKey.from_private_bytes(seed), secrets.token_hex().encode()
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "distrain")])
    # It is always valid, so that a wrong clock does no harm.
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, datetime(1970, 1, 1), datetime(9999, 1, 1))
    certificate = builder.sign(key, None).public_bytes(serialization.Encoding.PEM)
    encryption = serialization.BestAvailableEncryption(password)
    client, server = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile(buffering=0) as file:  # `ssl` reads a key only from a file.
        file.write(key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption))
        file.write(certificate)
        for context in (client, server):
            context.minimum_version, context.check_hostname = ssl.TLSVersion.TLSv1_3, False
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_cert_chain(file.name, password=password)
            context.load_verify_locations(cadata=certificate.decode())
    server.num_tickets = 0
    return client, server
