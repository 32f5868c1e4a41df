"""Generates the chart's schema from values.yaml and the settings model: python -m tests.deploy.schema."""

import inspect
import json
import re

import yaml
from pydantic.alias_generators import to_camel
from pydantic.json_schema import GenerateJsonSchema

from mkgc.settings import EXTERNAL_NAMES, Settings
from tests.deploy.chart import CHART

SCHEMA_PATH = CHART / "values.schema.json"

# The chart derives the first four from dryRun, port and auditVolume. The rest do not apply to a daemon.
EXCLUDED_SETTINGS = {"dry_run", "listen", "audit_log", "audit_port", "config", "once", "timeout"}

_STRING_PATTERNS = {
    "_convert_duration": r"^(0|([0-9]+(\.[0-9]+)?(ms|s|m|h|d))+)$",
    "_convert_size": r"^[0-9.]+([KMGT]i|[kMGT])?$",
}
_TYPES = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
_NAME = "[a-z0-9]([-a-z0-9.]*[a-z0-9])?"


class _InputSchemaGenerator(GenerateJsonSchema):
    """Adds the input formats of the model's validators, which pydantic omits from a schema."""

    def function_before_schema(self, schema):
        json_schema = super().function_before_schema(schema)
        pattern = _STRING_PATTERNS.get(schema["function"]["function"].__name__)
        return (
            json_schema | {"type": [json_schema["type"], "string"], "pattern": pattern}
            if pattern
            else json_schema
        )

    def function_after_schema(self, schema):
        json_schema = super().function_after_schema(schema)
        validator = schema["function"]["function"]
        pattern = inspect.isfunction(validator) and inspect.getclosurevars(validator).nonlocals.get("pattern")
        return json_schema | {"pattern": f"^({pattern})$"} if pattern else json_schema

    def nullable_schema(self, schema):
        return self.generate_inner(schema["schema"])


def _build_object(properties, *required):
    schema = {"type": "object", "additionalProperties": False, "properties": properties}
    return schema | {"required": list(required)} if required else schema


def _build_string(pattern):
    return {"type": "string", "pattern": f"^({pattern})$"}


def _build_array(item):
    return {"type": "array", "items": item}


def _build_settings_schema():
    fields = Settings.model_json_schema(schema_generator=_InputSchemaGenerator)["properties"]
    dropped = ("title", "description", "default", "format", "gt")
    properties = {
        to_camel(EXTERNAL_NAMES.get(name, name)): {
            key: value for key, value in field.items() if key not in dropped
        }
        for name, field in fields.items()
        if name not in EXCLUDED_SETTINGS
    }
    # Omitting one of these selects everything, so an empty list is probably a mistake.
    for key in ("cluster", "namespace", "reasons", "enforceReasons"):
        properties[key]["minItems"] = 1
    return _build_object(properties)


def _build_provider_schema():
    """cluster-inventory-api's format."""
    string = {"type": "string"}
    exec_config = {
        "apiVersion": string,
        "command": string,
        "args": _build_array(string),
        "env": _build_array(_build_object({"name": string, "value": string}, "name", "value")),
        "installHint": string,
        "provideClusterInfo": {"type": "boolean"},
        "interactiveMode": {"enum": ["Never", "IfAvailable"]},
    }
    provider = {
        "name": string,
        "execConfig": _build_object(exec_config, "apiVersion", "command"),
        "profileSourcedCLIArgsPolicy": {"enum": ["Append", "Ignore"]},
        "profileSourcedEnvVarsPolicy": {"enum": ["AppendIfNotExists", "Replace", "Ignore"]},
    }
    return _build_object(provider, "name", "execConfig")


def _build_refinements():
    """The schemas that a default value's type does not imply, by path or by key."""
    string, any_object = {"type": "string"}, {"type": "object"}
    string_map = {"type": "object", "additionalProperties": string}
    quantities = _build_object(
        {name: {"type": ["string", "number"]} for name in ("cpu", "memory", "ephemeral-storage")}
    )
    subject = {"kind": {"enum": ["User", "Group", "ServiceAccount"]}, "name": string, "namespace": string}
    subjects = _build_array(_build_object(subject | {"apiGroup": string}, "kind", "name"))
    # A misspelt key would leave an empty rule or peer, which allows everything.
    peers = _build_array(
        _build_object(dict.fromkeys(("namespaceSelector", "podSelector", "ipBlock"), any_object))
    )
    container_name = {"name": string | {"not": {"const": "mkgc"}}}
    containers = _build_array(any_object | {"properties": container_name, "required": ["name", "image"]})
    alerts = re.findall(r"alert: (\w+)", (CHART / "templates/prometheusrule.yaml").read_text())
    return {
        "settings": _build_settings_schema(),
        "image.repository": string | {"minLength": 1},
        "image.digest": _build_string("|sha256:[0-9a-f]{64}"),
        "image.pullPolicy": {"enum": ["Always", "IfNotPresent", "Never"]},
        "imagePullSecrets": _build_array(_build_object({"name": string}, "name")),
        # A Service's name, and at most 52 characters for the StatefulSet's revision label.
        "fullnameOverride": _build_string("|[a-z]([-a-z0-9]{0,50}[a-z0-9])?"),
        "replicas": {"type": "integer", "minimum": 0},
        "resources": _build_object({"requests": quantities, "limits": quantities}),
        # 8081 serves the audit log.
        "port": {"type": "integer", "minimum": 1024, "maximum": 65535, "not": {"const": 8081}},
        "auditVolume.size": _build_string("[1-9][0-9]{2,}Mi|[1-9][0-9]*Gi"),
        "workers.kueueSecretNames": _build_array(_build_string(_NAME)),
        "workers.kubeconfigsSecret": _build_string(f"|{_NAME}"),
        "workers.clusterProfileProviders": _build_array(_build_provider_schema()),
        "serviceAccount.name": _build_string(f"|{_NAME}"),
        "rbac.jobKinds": _build_array(_build_string(rf"[a-z][a-z0-9]*\.{_NAME}")),
        **dict.fromkeys(("rbac.viewers", "rbac.operators", "rbac.auditReaders"), subjects),
        "networkPolicy.metricsFrom": peers,
        "networkPolicy.egress": _build_array(_build_object({"to": peers, "ports": _build_array(any_object)})),
        "monitoring.podMonitor.interval": _build_string("([0-9]+(s|m|h))+"),
        "monitoring.alerts.garbageStaysSeconds": {"type": "integer", "minimum": 0},
        "monitoring.alerts.disabled": _build_array({"enum": alerts}),
        "extraEnv": _build_array(
            _build_object({"name": string, "value": string, "valueFrom": any_object}, "name")
        ),
        **dict.fromkeys(("initContainers", "extraContainers"), containers),
        **dict.fromkeys(("labels", "commonLabels", "podLabels", "nodeSelector"), string_map),
        **dict.fromkeys(("annotations", "podAnnotations"), string_map),
    }


def _build_schema(default, refinements, *path):
    if refined := refinements.get(".".join(path)) or (path and refinements.get(path[-1])):
        return refined
    if not (isinstance(default, dict) and default):
        return {"type": _TYPES[type(default)]}
    # Helm drops a key that is set to null, and a missing dryRun must not read as false.
    required = [key for key, value in default.items() if value not in ("", [], {})]
    return _build_object(
        {key: _build_schema(value, refinements, *path, key) for key, value in default.items()}, *required
    )


def generate_schema():
    schema = _build_schema(yaml.safe_load((CHART / "values.yaml").read_text()), _build_refinements())
    # Helm adds it when this is another chart's dependency.
    schema["properties"]["global"] = {"type": "object"}
    header = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "Generated: python -m tests.deploy.schema",
    }
    return json.dumps(header | schema, indent=2) + "\n"


if __name__ == "__main__":
    SCHEMA_PATH.write_text(generate_schema())
