"""Reads the subject and the expiry of a client's credentials. Nothing here verifies them."""

import base64
from typing import NamedTuple

import msgspec
from cryptography import x509
from msgspec import Struct

from mkgc.kube.config import ClientConfig

_MAX_TIMESTAMP = 253_402_300_799
"""The end of year 9999, which is the limit of datetime."""


class CredentialInfo(NamedTuple):
    description: str
    expires_at: float | None = None
    renewal: str = ""
    """How mkgc gets a new one. Empty if it does not."""


class _Claims(Struct):
    sub: str = ""
    exp: float | None = None
    bindings: dict[str, object] = msgspec.field(default_factory=dict, name="kubernetes.io")


def list_credentials(config: ClientConfig) -> list[CredentialInfo]:
    if config.expires is not None:
        return [
            CredentialInfo("the exec plugin's credential", config.expires, "the plugin is then run again")
        ]
    credentials = [_parse_certificate(config.certificate)] if config.certificate else []
    return credentials + ([_parse_token(config.token, config.is_token_from_file)] if config.token else [])


def _parse_certificate(pem: bytes) -> CredentialInfo:
    try:
        certificate = x509.load_pem_x509_certificate(pem)
    except ValueError:
        return CredentialInfo("the client certificate")
    subject = certificate.subject.rfc4514_string()
    return CredentialInfo(f"the client certificate of {subject}", certificate.not_valid_after_utc.timestamp())


def _parse_token(token: str, is_from_file: bool) -> CredentialInfo:
    try:
        _, payload, _ = token.split(".")
        claims = msgspec.json.decode(base64.urlsafe_b64decode(payload + "=="), type=_Claims)
    except ValueError:
        return CredentialInfo("the token")
    expires_at = claims.exp if claims.exp is not None and 0 <= claims.exp <= _MAX_TIMESTAMP else None
    # A projected token is bound to its pod. Nothing is known to rotate any other token file.
    renewal = "the kubelet rotates it before then" if is_from_file and "pod" in claims.bindings else ""
    return CredentialInfo(f"the token of {claims.sub}" if claims.sub else "the token", expires_at, renewal)
