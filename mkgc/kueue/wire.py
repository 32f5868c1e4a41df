"""The fields of a Workload that mkgc decodes. v1beta1 and v1beta2 agree on all of them."""

from datetime import datetime

from msgspec import Struct

from mkgc.kube.meta import Metadata
from mkgc.kueue.requests import PodSet


class Condition(Struct, rename="camel", gc=False):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None


class CheckState(Struct, rename="camel", gc=False):
    name: str
    state: str
    message: str = ""
    last_transition_time: datetime | None = None


class Admission(Struct, rename="camel", gc=False):
    cluster_queue: str = ""


class WorkloadStatus(Struct, rename="camel", frozen=True, gc=False):
    conditions: tuple[Condition, ...] = ()
    admission_checks: tuple[CheckState, ...] = ()
    admission: Admission | None = None
    cluster_name: str | None = None


class WorkloadSpec(Struct, rename="camel", gc=False):
    active: bool | None = None
    queue_name: str = ""
    pod_sets: tuple[PodSet, ...] = ()


class WorkloadObject(Struct, gc=False):
    metadata: Metadata
    spec: WorkloadSpec
    status: WorkloadStatus = WorkloadStatus()
