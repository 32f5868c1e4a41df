"""Access providers: the exec plugins for ClusterProfile workers, in cluster-inventory-api's file format."""

from functools import lru_cache
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from mkgc.documents import convert_document, parse_mapping, read_file
from mkgc.errors import SettingsError
from mkgc.kube.endpoint import ClusterEntry
from mkgc.kube.exec_plugin import ExecConfig, ExecVariable

PROVIDER_FILE_LIMIT = 2**20
ARGS_EXTENSION = "clusterprofiles.multicluster.x-k8s.io/exec/additional-args"
ENV_EXTENSION = "clusterprofiles.multicluster.x-k8s.io/exec/additional-envs"


class AccessProvider(Struct, frozen=True, rename="camel", omit_defaults=True):
    name: str
    exec_config: ExecConfig
    args_policy: Literal["", "Ignore", "Append"] = field(default="", name="profileSourcedCLIArgsPolicy")
    env_policy: Literal["", "Ignore", "AppendIfNotExists", "Replace"] = field(
        default="", name="profileSourcedEnvVarsPolicy"
    )

    def build_exec_config(self, cluster: ClusterEntry, description: str) -> ExecConfig:
        """Add the arguments and variables from `cluster`'s extensions that this provider's policies allow."""
        args = self.exec_config.args or ()
        env = {variable.name: variable.value for variable in self.exec_config.env or ()}
        if self.args_policy == "Append":
            extension = cluster.get_extension(ARGS_EXTENSION) or ()
            args += convert_document(extension, tuple[str, ...], f"{ARGS_EXTENSION} of {description}")
        if self.env_policy in ("AppendIfNotExists", "Replace"):
            extension = cluster.get_extension(ENV_EXTENSION) or {}
            profile_env = convert_document(extension, dict[str, str], f"{ENV_EXTENSION} of {description}")
            env = env | profile_env if self.env_policy == "Replace" else profile_env | env
        variables = tuple(ExecVariable(*item) for item in env.items())
        return replace(self.exec_config, args=args, env=variables, interactive_mode="Never")


class _ProviderFile(Struct):
    providers: tuple[AccessProvider, ...]


class _KueueProvider(Struct, rename="camel"):
    name: str
    exec_config: ExecConfig


class _KueueClusterProfileSection(Struct, rename="camel"):
    access_providers: list[_KueueProvider] | None = None
    credentials_providers: list[_KueueProvider] | None = None


def read_provider_file(path: Path) -> tuple[AccessProvider, ...]:
    description = f"--clusterprofile-provider-file {path}"
    return _parse_provider_file(read_file(path, description, PROVIDER_FILE_LIMIT), description)


@lru_cache(maxsize=1)
def _parse_provider_file(data: bytes, description: str) -> tuple[AccessProvider, ...]:
    return convert_document(parse_mapping(data, description), _ProviderFile, description).providers


def render_provider_file(section: object) -> str | None:
    """The provider file equivalent to Kueue's `multiKueue.clusterProfile` section, if it has providers."""
    try:
        parsed = convert_document(section, _KueueClusterProfileSection, "multiKueue.clusterProfile")
    except SettingsError:
        return None
    providers = parsed.access_providers or parsed.credentials_providers
    return msgspec.json.format(msgspec.json.encode({"providers": providers})).decode() if providers else None
