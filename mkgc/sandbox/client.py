"""A small client for setting up and inspecting a sandbox cluster. Objects are plain dicts."""

import asyncio
import json
import ssl
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Self

import aiohttp

from mkgc.errors import MkgcError

type Object = dict[str, Any]

MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
_DISCOVERY = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
_CRD = "CustomResourceDefinition"


class RestResource(NamedTuple):
    api_version: str
    plural: str


BUILT_IN = {
    kind: RestResource(api_version, kind.lower() + "s")
    for api_version, kinds in {
        "v1": "ConfigMap Event Namespace PersistentVolumeClaim Pod Secret Service ServiceAccount",
        "admissionregistration.k8s.io/v1": "MutatingWebhookConfiguration ValidatingWebhookConfiguration",
        "apiextensions.k8s.io/v1": _CRD,
        "apps/v1": "Deployment StatefulSet",
        "batch/v1": "CronJob Job",
        "coordination.k8s.io/v1": "Lease",
        "rbac.authorization.k8s.io/v1": "ClusterRole ClusterRoleBinding Role RoleBinding",
    }.items()
    for kind in kinds.split()
}


class ApiError(MkgcError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class SandboxClient:
    """Resolves the kinds in BUILT_IN, and the stored version of each CRD passed to `install`.

    Omit `namespace` for a cluster-scoped kind, or to list across namespaces.
    """

    def __init__(
        self, name: str, url: str, token: str, tls: ssl.SSLContext, resources: dict[str, RestResource]
    ) -> None:
        self.name, self.resources = name, resources
        self._url, self._token, self._tls = url, token, tls

    async def __aenter__(self) -> Self:
        self.session = aiohttp.ClientSession(
            self._url,
            headers={"Authorization": f"Bearer {self._token}"},
            connector=aiohttp.TCPConnector(ssl=self._tls, limit=32),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.session.close()

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        content_type: str = "application/json",
        accept: str = "application/json",
        **query: str,
    ) -> Object:
        """Send a request and return the decoded response. Raise ApiError on an error status."""
        data = None if body is None else json.dumps(body)
        headers = {"Content-Type": content_type, "Accept": accept}
        async with self.session.request(method, path, data=data, headers=headers, params=query) as response:
            if not response.ok:
                text = await response.text()
                raise ApiError(
                    f"{self.name}: {method} {path}: {response.status} {text[:1000]}", response.status
                )
            result: Object = await response.json()
            return result

    def path(self, kind: str, name: str = "", namespace: str = "") -> str:
        api_version, plural = self.resources[kind]
        root = "/api/v1" if api_version == "v1" else f"/apis/{api_version}"
        return "/".join(filter(None, (root, namespace and f"namespaces/{namespace}", plural, name)))

    def get_object_path(self, obj: Object) -> str:
        return self.path(obj["kind"], obj["metadata"]["name"], obj["metadata"].get("namespace", ""))

    async def create(self, obj: Object) -> Object:
        """Create `obj` in this cluster's API version of its kind, then write its status if it has one."""
        body = obj | {"apiVersion": self.resources[obj["kind"]].api_version}
        path = self.path(obj["kind"], namespace=obj["metadata"].get("namespace", ""))
        created = await self.request("POST", path, body)
        return await self.patch_status(created, obj["status"]) if obj.get("status") else created

    async def apply(self, obj: Object) -> Object:
        """Create `obj`, or merge-patch the existing object with it."""
        try:
            return await self.create(obj)
        except ApiError as error:
            if error.status != 409:
                raise
            return await self.patch(obj, {key: obj[key] for key in obj.keys() - {"apiVersion"}})

    async def get(self, kind: str, name: str, namespace: str = "") -> Object | None:
        return await self._request_if_exists("GET", self.path(kind, name, namespace))

    async def read(self, obj: Object) -> Object:
        """Return the current state of `obj`, which must exist."""
        return await self.request("GET", self.get_object_path(obj))

    async def list_objects(self, kind: str, namespace: str = "", *, labels: str = "") -> list[Object]:
        listing = await self.request("GET", self.path(kind, namespace=namespace), labelSelector=labels)
        return [{"apiVersion": listing["apiVersion"], "kind": kind} | item for item in listing["items"]]

    async def list_names(self, kind: str, namespace: str = "", *, labels: str = "") -> list[str]:
        return [item["metadata"]["name"] for item in await self.list_objects(kind, namespace, labels=labels)]

    async def patch(self, obj: Object, changes: Object) -> Object:
        """Merge-patch `obj` with `changes`."""
        return await self.request("PATCH", self.get_object_path(obj), changes, content_type=MERGE_PATCH)

    async def patch_status(self, obj: Object, changes: Object) -> Object:
        """Merge-patch the status subresource. `changes` is the content of `status`."""
        path = f"{self.get_object_path(obj)}/status"
        return await self.request("PATCH", path, {"status": changes}, content_type=MERGE_PATCH)

    async def delete(self, obj: Object, *, propagation: str = "Background", force: bool = False) -> None:
        """Delete `obj` if it exists. `force` removes its finalizers first."""
        if force:
            await self._remove_finalizers(obj)
        await self._request_if_exists("DELETE", self.get_object_path(obj), {"propagationPolicy": propagation})

    async def purge(self, kind: str, namespace: str = "", *, labels: str = "") -> None:
        """Delete every object of `kind`, removing any finalizers."""
        objects = await self.list_objects(kind, namespace, labels=labels)
        await asyncio.gather(
            *(self.delete(obj, force=bool(obj["metadata"].get("finalizers"))) for obj in objects)
        )

    async def create_namespace(self, name: str, labels: dict[str, str] | None = None) -> None:
        """Create the namespace, or add `labels` to the existing one."""
        await self.apply({"kind": "Namespace", "metadata": {"name": name, "labels": labels or {}}})

    async def request_token(self, account: str, namespace: str, *, seconds: int = 3600) -> str:
        """Request a token for the ServiceAccount `account`, creating it if necessary."""
        service_account = await self.apply(
            {"kind": "ServiceAccount", "metadata": {"name": account, "namespace": namespace}}
        )
        response = await self.request(
            "POST", f"{self.get_object_path(service_account)}/token", {"spec": {"expirationSeconds": seconds}}
        )
        return str(response["status"]["token"])

    async def grant(self, user: str, rules: list[Object], namespace: str = "") -> None:
        """Set the RBAC rules of `user`, cluster-wide or in `namespace`."""
        role = "Role" if namespace else "ClusterRole"
        metadata = {"name": f"sandbox:{user}", "namespace": namespace}
        await self.apply({"kind": role, "metadata": metadata, "rules": rules})
        binding = {
            "roleRef": {"kind": role, "name": metadata["name"]},
            "subjects": [{"kind": "User", "name": user}],
        }
        await self.apply({"kind": f"{role}Binding", "metadata": metadata, **binding})

    async def install(self, crds: Iterable[Object]) -> None:
        """Install or upgrade CRDs, and wait until discovery shows exactly their served versions.

        For the next 5 s, Kubernetes delays each create request for a new kind by 2 s.
        """
        await asyncio.gather(*map(self._install_crd, crds))

    async def uninstall(self, crds: Iterable[Object]) -> None:
        """Delete CRDs with all their objects, and wait until the deletion is complete."""
        await asyncio.gather(*map(self._uninstall_crd, crds))

    async def _install_crd(self, crd: Object) -> None:
        spec = crd["spec"]
        await self.apply(crd)
        served = {version["name"] for version in spec["versions"] if version["served"]}
        stored = next(version["name"] for version in spec["versions"] if version["storage"])
        self.resources[spec["names"]["kind"]] = RestResource(
            f"{spec['group']}/{stored}", spec["names"]["plural"]
        )

        async def is_discovered() -> bool:
            return await self._get_served_versions(crd) == served

        await self._wait_until(is_discovered, f"the CRD {crd['metadata']['name']} is not served")

    async def _uninstall_crd(self, crd: Object) -> None:
        name = crd["metadata"]["name"]
        if await self._get_served_versions(crd):
            await self.purge(crd["spec"]["names"]["kind"])
        await self.delete(crd)

        async def is_deleted() -> bool:
            return not await self.get(_CRD, name) and not await self._get_served_versions(crd)

        await self._wait_until(is_deleted, f"the CRD {name} is not deleted")

    async def _get_served_versions(self, crd: Object) -> set[str]:
        groups = (await self.request("GET", "/apis", accept=_DISCOVERY))["items"]
        return {
            version["version"]
            for group in groups
            if group["metadata"]["name"] == crd["spec"]["group"]
            for version in group["versions"]
            for resource in version.get("resources") or []
            if resource["resource"] == crd["spec"]["names"]["plural"]
        }

    async def _wait_until(self, condition: Callable[[], Awaitable[bool]], error_message: str) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(60):
                while not await condition():
                    await asyncio.sleep(0.1)
                return
        raise MkgcError(f"{self.name}: {error_message} after 60 s. Check its status for the cause.")

    async def _remove_finalizers(self, obj: Object) -> None:
        changes = {"metadata": {"finalizers": None}}
        await self._request_if_exists("PATCH", self.get_object_path(obj), changes, MERGE_PATCH)

    async def _request_if_exists(
        self, method: str, path: str, body: object = None, content_type: str = "application/json"
    ) -> Object | None:
        try:
            return await self.request(method, path, body, content_type=content_type)
        except ApiError as error:
            if error.status != 404:
                raise
            return None
