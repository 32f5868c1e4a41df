"""Users with fewer permissions than mkgc, and their kubeconfigs."""

import asyncio

from tests.support.waiting import wait_until

KUEUE = "kueue.x-k8s.io"
USER = "limited"
CONTEXTS = ("--worker-context", "worker1=worker1", "--worker-context", "worker2=worker2")


def build_rule(group, resources, verbs):
    return {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split()}


async def grant_rules(fleet, client, rules, namespace=""):
    """Return once the API server's authorizer allows the last rule."""
    await client.grant(USER, rules, namespace)
    last_rule = rules[-1]
    resource, _, subresource = last_rule["resources"][0].partition("/")
    attributes = {"group": last_rule["apiGroups"][0], "resource": resource, "subresource": subresource}
    spec = {
        "user": USER,
        "resourceAttributes": attributes | {"verb": last_rule["verbs"][0], "namespace": namespace},
    }

    async def is_allowed():
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return (await client.request("POST", path, {"spec": spec}))["status"]["allowed"]

    await wait_until(is_allowed)


def build_mirror_rules(verbs="list"):
    kinds = {KUEUE: "workloads", "batch": "jobs", "": "pods", "apps": "statefulsets"}
    return [build_rule(group, resources, verbs) for group, resources in kinds.items()]


async def become_viewer(fleet):
    """Switch to a user who may read only the test's namespace, and no Secret."""
    namespaced_rules = [build_rule(KUEUE, "workloads", "get list"), build_rule("", "events", "list")]
    await asyncio.gather(
        grant_rules(
            fleet,
            fleet.manager,
            [build_rule(KUEUE, "admissionchecks multikueueclusters multikueueconfigs", "list")],
        ),
        grant_rules(fleet, fleet.manager, [build_rule("", "configmaps", "get")], fleet.kueue_namespace),
        grant_rules(fleet, fleet.manager, namespaced_rules, fleet.namespace),
        *(
            grant_rules(fleet, worker, build_mirror_rules(), fleet.namespace)
            for worker in fleet.workers.values()
        ),
    )
    fleet.kubeconfig = fleet.write_yaml("kubeconfig", fleet.sandbox.build_kubeconfig(USER))
