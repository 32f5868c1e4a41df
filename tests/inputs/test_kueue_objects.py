"""Kueue's ConfigMap, MultiKueueClusters and AdmissionChecks."""

import json

import pytest

from mkgc.errors import SettingsError
from mkgc.kube.response import build_status_error
from mkgc.kueue.config import KEY, read_config
from mkgc.kueue.registry import Registration, decode_check, decode_registration
from mkgc.settings import Settings


class FakeManager:
    """Responds with the ConfigMap's data in each namespace, or with an HTTP status."""

    def __init__(self, responses):
        self.responses = responses

    async def read(self, resource, namespace, name):
        response = self.responses.get(namespace) if name == "kueue-manager-config" else None
        if isinstance(response, int):
            raise build_status_error(response, b"")
        return response and json.dumps({"data": response}).encode()


async def parse_config(content, **flags):
    return await read_config(FakeManager({"kueue-system": {KEY: content}}), Settings(**flags))


@pytest.mark.parametrize(
    ("content", "origin", "is_ambiguous"),
    [
        ("kind: Configuration\nhealth: {port: 8081}", "multikueue", False),
        ("multiKueue:\n", "multikueue", False),
        ("multiKueue: {origin: east}", "east", False),
        ("multiKueue: {origin: 1.10}", "1.10", False),
        ("multiKueue: {<<: {origin: east}}", "east", False),
        ("multiKueue: {gcInterval: 10s}", "multikueue", False),
        ("multiKueue: {gcInterval: 0}", "multikueue", True),
        ("multiKueue: {gcInterval: 0m0s, origin: multikueue}", "multikueue", True),
        ("multiKueue: {gcInterval: 0s, origin: east}", "east", False),
    ],
)
async def test_origin_comes_from_the_configmap(content, origin, is_ambiguous):
    config = await parse_config(content)
    assert (config.origin, config.is_origin_ambiguous) == (origin, is_ambiguous)


async def test_origin_flag_takes_precedence_and_is_unambiguous():
    config = await parse_config("multiKueue: {gcInterval: 0}", origin="west")
    assert (config.origin, config.configured_origin, config.is_origin_ambiguous) == (
        "west",
        "multikueue",
        False,
    )


async def test_external_frameworks_become_kinds():
    config = await parse_config(
        "multiKueue: {externalFrameworks: [{name: PipelineRun.v1.tekton.dev}, {name: Odd}]}"
    )
    assert config.external_kinds == (("tekton.dev", "PipelineRun"),)


@pytest.mark.parametrize("default_namespace_response", [None, 403])
async def test_kueue_is_found_in_openshifts_namespace(default_namespace_response):
    manager = FakeManager(
        {
            "kueue-system": default_namespace_response,
            "openshift-kueue-operator": {KEY: "multiKueue: {origin: east}"},
        }
    )
    config = await read_config(manager, Settings())
    assert (config.namespaces, config.origin) == (("openshift-kueue-operator",), "east")


@pytest.mark.parametrize(
    ("response", "expected_error"),
    [
        (None, "does not exist"),
        (403, "no permission to get"),
        ({"config.yaml": ""}, "has no key"),
        ({KEY: "multiKueue: ["}, "invalid YAML"),
        ({KEY: "multiKueue: east"}, "malformed"),
        ({KEY: "multiKueue: {origin: 'a,b'}"}, "not a valid label value"),
    ],
)
async def test_origin_is_never_guessed(response, expected_error):
    manager = FakeManager({"kueue-system": response})
    with pytest.raises(SettingsError, match=f"origin is unknown: .*{expected_error}.*--origin"):
        await read_config(manager, Settings())
    assert (await read_config(manager, Settings(origin="east"))).origin == "east"


def encode_object(spec, name="east", **metadata):
    return json.dumps({"metadata": {"name": name, "uid": "1", **metadata}, "spec": spec}).encode()


@pytest.mark.parametrize(
    ("spec", "source"),
    [
        ({"kubeConfig": {"location": "key", "locationType": "Secret"}}, {"secret": "key"}),
        ({"clusterSource": {"kubeConfig": {"location": "key"}}}, {"secret": "key"}),
        ({"clusterSource": {"kubeConfig": {"location": "/etc/east", "locationType": "Path"}}}, {}),
        ({"clusterSource": {"clusterProfileRef": {"name": "profile"}}}, {"cluster_profile": "profile"}),
        ({"kubeConfig": "invalid"}, {}),
    ],
)
def test_credential_source_is_decoded_from_every_api_version(spec, source):
    assert decode_registration(encode_object(spec)) == Registration("east", "1", **source)
    assert decode_registration(encode_object(spec, annotations={"mkgc/keep": "true"})).paused


def test_check_is_multikueues_by_its_controller_and_not_by_its_name():
    assert decode_check(encode_object({"controllerName": "kueue.x-k8s.io/multikueue"}, "dispatch")).multikueue
    assert not decode_check(encode_object({"controllerName": "example.com/gate"}, "multikueue")).multikueue
