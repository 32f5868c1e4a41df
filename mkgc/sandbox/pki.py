"""A temporary certificate authority for the sandbox's servers and clients."""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

lazy import trustme

from mkgc.errors import MkgcError


class KeyPair(NamedTuple):
    """A certificate and its private key, both PEM-encoded."""

    certificate: bytes
    key: bytes

    def write(self, directory: Path, name: str) -> tuple[Path, Path]:
        """Write NAME.crt and NAME.key to `directory`, and return their paths."""
        certificate_path, key_path = directory / f"{name}.crt", directory / f"{name}.key"
        certificate_path.write_bytes(self.certificate)
        key_path.write_bytes(self.key)
        return certificate_path, key_path


class Authority:
    def __init__(self) -> None:
        if not find_spec("trustme"):
            raise MkgcError('the sandbox requires the package trustme. Install mkgc with its "demo" extra.')
        self._ca = trustme.CA()
        self.certificate = self._ca.cert_pem.bytes()

    def issue_server_certificate(self, *hosts: str) -> KeyPair:
        """Issue a server certificate for DNS names or IP addresses, by default those of loopback."""
        return _to_key_pair(self._ca.issue_cert(*(hosts or ("localhost", "127.0.0.1"))))

    def issue_client_certificate(self, user: str, group: str | None = None) -> KeyPair:
        """Issue a client certificate that the API servers authenticate as `user`, in `group`."""
        # Go rejects the empty subjectAltName extension that trustme writes when it has no identity.
        return _to_key_pair(self._ca.issue_cert("client.invalid", common_name=user, organization_name=group))


def _to_key_pair(leaf: trustme.LeafCert) -> KeyPair:
    return KeyPair(leaf.cert_chain_pems[0].bytes(), leaf.private_key_pem.bytes())
