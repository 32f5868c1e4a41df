"""Running jobs as Kueue leaves them: a manager Workload, and a mirror Workload and a mirror job on a worker.

One template is built with placeholders, and each instance substitutes them in its serialised bytes.
"""

import json
import re
from typing import NamedTuple

from mkgc.sandbox import jobs, workloads
from mkgc.sandbox.client import Object

ORIGIN = "multikueue"
WORKLOAD_SIZE = 6000
REQUESTS = {"cpu": "8", "memory": "64Gi", "nvidia.com/gpu": "4"}
TIMESTAMP = "2027-01-04T10:00:00Z"
# Protobuf has length prefixes, so the first two are replaced by strings of the same length.
NUMBER, NAMESPACE, WORKER = "9876543", "team-87654", "worker0"


class Instance(NamedTuple):
    number: int
    namespace: str
    worker: str

    def render(self, template: bytes) -> bytes:
        return (
            template.replace(NUMBER.encode(), b"%07d" % self.number)
            .replace(NAMESPACE.encode(), self.namespace.encode())
            .replace(WORKER.encode(), self.worker.encode())
        )

    def get_name(self, template: Object) -> str:
        return self.render(template["metadata"]["name"].encode()).decode()


def build_instances(numbers: range, worker_count: int = 2, namespace_count: int = 40) -> list[Instance]:
    """Distribute the jobs round-robin over the workers and the namespaces."""
    return [
        Instance(number, f"team-{number % namespace_count:05}", f"worker{number % worker_count + 1}")
        for number in numbers
    ]


class JobTemplate:
    def __init__(self, kind: jobs.SandboxJobKind = jobs.JOB, size: int = WORKLOAD_SIZE) -> None:
        """Both Workloads have about `size` bytes of JSON, including managedFields."""
        job = _add_server_fields(
            jobs.build_job(f"train-model-{NUMBER}", NAMESPACE, kind, requests=REQUESTS), 1
        )
        name = f"{kind.kind.lower()}-train-model-{NUMBER}-5f2c1"
        pending = workloads.build_workload(job, name=name, requests=REQUESTS)
        running = workloads.admit_workload(workloads.reserve_quota(pending), WORKER)
        self.kind = kind
        self.workload = workloads.pad_to_size(_add_server_fields(running, 2), size)
        self.rejected = workloads.pad_to_size(_add_server_fields(workloads.reject_check(running), 2), size)
        self.mirror_job = _add_server_fields(jobs.build_mirror_job(job, name, ORIGIN, kind), 3)
        mirror = workloads.build_mirror_workload(pending, ORIGIN)
        mirror["metadata"]["ownerReferences"] = [workloads.build_owner_reference(self.mirror_job)]
        mirror = workloads.admit_workload(workloads.reserve_quota(mirror, checks=()))
        self.mirror_workload = workloads.pad_to_size(_add_server_fields(mirror, 4), size)


def encode_object(obj: Object, timestamp: str = TIMESTAMP) -> bytes:
    """Serialise `obj` as an API server does, with every timestamp set to `timestamp`."""
    text = json.dumps(obj, sort_keys=True, separators=(",", ":"))
    return re.sub(r"\d{4}-\d\d-\d\dT[\d:]{8}Z", timestamp, text).encode()


def _add_server_fields(obj: Object, uid_prefix: int) -> Object:
    uid = f"{uid_prefix:08}-6d1f-4c2a-9e3b-00000{NUMBER}"
    fields = {"uid": uid, "creationTimestamp": TIMESTAMP, "generation": 1}
    return workloads.add_managed_fields(obj | {"metadata": obj["metadata"] | fields})


JOB = JobTemplate()
