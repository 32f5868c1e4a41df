"""Builds schemaless CRDs for Kueue's kinds and for job kinds."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from mkgc.errors import MkgcError
from mkgc.sandbox.client import Object

KUEUE = "kueue.x-k8s.io"
_NAMESPACED = ("Workload", "LocalQueue")
_CLUSTER_SCOPED = ("AdmissionCheck", "MultiKueueCluster", "MultiKueueConfig")


def build_crd(
    group: str,
    kind: str,
    plural: str,
    served: Sequence[str],
    *,
    stored: str | None = None,
    retired: Sequence[str] = (),
    namespaced: bool = True,
) -> Object:
    """Build a CRD. `stored` defaults to the last served version; `retired` versions are not served."""
    versions = [
        {
            "name": name,
            "served": name in served,
            "storage": name == (stored or served[-1]),
            "subresources": {"status": {}},
            "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
        }
        for name in (*retired, *served)
    ]
    # Kubernetes rejects a CRD in a group below k8s.io, such as sparkoperator.k8s.io, without this.
    annotations = {"api-approved.kubernetes.io": "unapproved"} if group.endswith(".k8s.io") else {}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}", "annotations": annotations},
        "spec": {
            "group": group,
            "names": {"kind": kind, "plural": plural},
            "scope": "Namespaced" if namespaced else "Cluster",
            "versions": versions,
        },
    }


def build_kueue_crds(*served: str, stored: str | None = None) -> list[Object]:
    """Build the CRDs of Kueue's kinds, by default with v1beta2 only.

    As in Kueue 0.8, "v1alpha1" applies to the MultiKueue kinds, and means v1beta1 for the others. Any set
    can be installed over another, as an upgrade: no field is converted.
    """
    crds = []
    for kind in _NAMESPACED + _CLUSTER_SCOPED:
        alias = {} if kind.startswith("MultiKueue") else {"v1alpha1": "v1beta1"}
        versions = list(dict.fromkeys(alias.get(version, version) for version in served or ["v1beta2"]))
        crds.append(
            build_crd(
                KUEUE,
                kind,
                kind.lower() + "s",
                versions,
                stored=stored and alias.get(stored, stored),
                # Kubernetes refuses to drop a version that was once stored.
                retired=[v for v in ("v1alpha1", "v1beta1", "v1beta2") if v not in versions],
                namespaced=kind in _NAMESPACED,
            )
        )
    return crds


def load_crds(directory: Path) -> list[Object]:
    """Load the CRDs in a directory of YAML files, such as a Kueue release's config/components/crd/bases."""
    documents = [
        document
        for path in sorted(directory.glob("*.yaml"))
        for document in yaml.load_all(path.read_bytes(), yaml.CSafeLoader)
    ]
    crds = [d for d in documents if d and d.get("kind") == "CustomResourceDefinition"]
    if not crds:
        raise MkgcError(
            f"{directory} has no CRD in a *.yaml file. Specify the directory that contains the CRDs."
        )
    return [{key: value for key, value in definition.items() if key != "status"} for definition in crds]
