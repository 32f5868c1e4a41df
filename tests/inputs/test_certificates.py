"""Certificates that kubectl accepts and Python, by default, does not."""

import ssl
from datetime import UTC, datetime, timedelta

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from mkgc.kube.config import ClientConfig
from mkgc.kube.transport import Transport
from mkgc.sandbox.pki import Authority, KeyPair


def build_chain_without_key_identifiers():
    """A CA certificate and a server key pair, like those of many older clusters."""
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer, now = x509.Name.from_rfc4514_string("CN=kubernetes"), datetime.now(UTC)

    def sign_certificate(subject, key, extension):
        builder = x509.CertificateBuilder(issuer, subject, key.public_key(), 1, now, now + timedelta(days=1))
        return (
            builder.add_extension(extension, False).sign(ca_key, hashes.SHA256()).public_bytes(Encoding.PEM)
        )

    hosts = x509.SubjectAlternativeName([x509.DNSName("kubernetes")])
    pair = KeyPair(
        sign_certificate(x509.Name.from_rfc4514_string("CN=kube-apiserver"), key, hosts),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )
    return sign_certificate(issuer, ca_key, x509.BasicConstraints(True, None)), pair


async def test_chain_without_key_identifiers_is_accepted_and_still_verified(tmp_path):
    ca, pair = build_chain_without_key_identifiers()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*pair.write(tmp_path, "server"))

    async def respond(_):
        return web.Response(status=204)

    async def get_status(ca, name):
        transport = Transport(ClientConfig(server=str(server.make_url("")), ca=ca, tls_server_name=name))
        try:
            return (await transport.send("GET", "/version", {}, None, aiohttp.ClientTimeout(5))).status
        finally:
            await transport.close()

    server = RawTestServer(respond)
    await server.start_server(ssl=tls)
    async with server:
        assert await get_status(ca, "kubernetes") == 204
        for arguments in [(Authority().certificate, "kubernetes"), (ca, "another")]:
            with pytest.raises(aiohttp.ClientConnectorCertificateError):
                await get_status(*arguments)
