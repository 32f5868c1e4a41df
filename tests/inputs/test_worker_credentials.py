"""Caching of a worker's Secret, and which failures mean that its credentials do not exist."""

import asyncio
import json
from base64 import b64encode

import pytest

from mkgc.errors import SettingsError
from mkgc.kube.errors import ClusterError
from mkgc.kube.response import build_status_error
from mkgc.kueue import credentials
from mkgc.kueue.config import KueueConfig
from mkgc.kueue.credentials import CredentialsNotFoundError, WorkerConfigProvider
from mkgc.kueue.registry import Registration
from mkgc.settings import Settings

SECRET_WORKER = Registration("east", secret="east")


class FakeManager:
    """Each read returns or raises the next of `responses`."""

    config = KueueConfig(("kueue-system",), "multikueue")

    def __init__(self, *responses):
        self.responses = list(responses)

    def get_client(self):
        return self

    async def read(self, resource, namespace, name):
        if isinstance(response := self.responses.pop(0), Exception):
            raise response
        return response


def encode_secret(token):
    kubeconfig = {
        "clusters": [{"name": "east", "cluster": {"server": "https://east.example"}}],
        "users": [{"name": "east", "user": {"token": token}}],
        "contexts": [{"name": "east", "context": {"cluster": "east", "user": "east"}}],
    }
    return json.dumps({"data": {"kubeconfig": b64encode(json.dumps(kubeconfig).encode()).decode()}}).encode()


async def test_secret_is_refetched_periodically_and_stays_cached_during_a_manager_outage(monkeypatch):
    monkeypatch.setattr(credentials, "REFETCH_INTERVAL", 0.3)
    monkeypatch.setattr(credentials, "MIN_REFETCH_INTERVAL", 0.3)
    manager = FakeManager(
        encode_secret("first"), ClusterError("the manager is down"), encode_secret("second")
    )
    provider = WorkerConfigProvider(SECRET_WORKER, Settings(), manager)
    tokens = []
    while manager.responses:
        tokens.append((await provider.load()).token)
        await asyncio.sleep(0.01)
    assert tokens == ["first"] * (len(tokens) - 1) + ["second"]
    assert len(tokens) > 3


async def test_changed_registration_is_used_by_the_next_load():
    provider = WorkerConfigProvider(
        SECRET_WORKER, Settings(), FakeManager(encode_secret("a"), encode_secret("b"))
    )
    assert (await provider.load()).token == "a"
    provider.registration = Registration("east", secret="renamed")
    assert (await provider.load()).token == "b"


@pytest.mark.parametrize(
    ("registration", "response", "expected_type", "expected_error"),
    [
        (SECRET_WORKER, None, CredentialsNotFoundError, "Secret kueue-system/east does not exist"),
        (Registration("east"), None, CredentialsNotFoundError, "Only Kueue can read a Path"),
        (
            Registration("east", cluster_profile="p"),
            None,
            CredentialsNotFoundError,
            "needs --clusterprofile-",
        ),
        (SECRET_WORKER, build_status_error(403, b""), SettingsError, "no permission to get Secret"),
        (SECRET_WORKER, b"{}", SettingsError, 'has no key "kubeconfig"'),
        (SECRET_WORKER, encode_secret("a\nb"), SettingsError, "line break"),
        (SECRET_WORKER, build_status_error(500, b""), ClusterError, "from the manager: HTTP 500"),
    ],
)
async def test_credentials_are_not_found_only_if_they_do_not_exist(
    registration, response, expected_type, expected_error
):
    with pytest.raises(expected_type, match=expected_error) as raised:
        await WorkerConfigProvider(registration, Settings(), FakeManager(response)).load()
    assert raised.type is expected_type
