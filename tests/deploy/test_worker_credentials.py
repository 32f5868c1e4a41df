"""kubeconfigs.example/ on real workers: the roles, the script and the three kinds of kubeconfig."""

import json
import os
from base64 import b64encode

import pytest
import yaml

from mkgc.sandbox import workloads
from mkgc.sandbox.jobs import KINDS
from mkgc.sandbox.programs import find_program
from tests.deploy.chart import WORKER_ROLES, CommandError, run_program
from tests.deploy.release import build_admin_environment, list_forbidden_requests, run_controller

EXAMPLES = WORKER_ROLES.parent
COLLECTOR = "system:serviceaccount:mkgc:collector"


def apply_role(fleet, worker, role):
    run_program(
        find_program("kubectl"),
        "--context",
        worker,
        "apply",
        "-f",
        WORKER_ROLES / role,
        env=build_admin_environment(fleet),
    )


def make_kubeconfig(fleet, *args):
    path = os.pathsep.join((str(find_program("kubectl").parent), os.environ["PATH"]))
    return run_program(
        EXAMPLES / "make-kubeconfig.sh", *args, env=build_admin_environment(fleet) | {"PATH": path}
    )


async def test_worker_roles_and_the_scripts_kubeconfigs_are_sufficient_to_collect(fleet):
    for worker in fleet.workers:
        apply_role(fleet, worker, "read.yaml")
        await fleet.register(worker, "Not to be used.")
    with run_controller(
        fleet, "worker2", "serviceaccount-token", "--service-account-private-key-file=tls.key"
    ):
        kubeconfigs = {
            "worker1": make_kubeconfig(fleet, "worker1"),
            "worker2": make_kubeconfig(fleet, "worker2", "forever"),
        }
    for worker, text in kubeconfigs.items():
        assert fleet.sandbox.tokens["admin"] not in text
        directory = fleet.write_yaml(f"kubeconfigs/{worker}", yaml.safe_load(text)).parent

    job = await fleet.start("train")
    await fleet.worker1.patch(job.workload, {"metadata": {"finalizers": [workloads.FINALIZER]}})
    group = await fleet.start("group", "worker2", KINDS["Pod"], pods=2)
    for each in (job, group):
        await fleet.reject(each)

    async with fleet.run_daemon("--kubeconfigs", directory, dry_run=True) as daemon:
        await daemon.wait_for_records("would_delete", 5)
    for worker in fleet.workers:
        apply_role(fleet, worker, "delete.yaml")
    async with fleet.run_daemon("--kubeconfigs", directory):
        for each in (job, group):
            await fleet.wait_until_collected(each)

    assert [list_forbidden_requests(fleet, worker, COLLECTOR) for worker in fleet.workers] == [set(), set()]
    patched = {write.resource for write in fleet.list_writes(user=COLLECTOR) if write.verb == "patch"}
    assert patched == {"workloads", "workloads/status"}


async def test_script_names_a_missing_service_account(fleet):
    with pytest.raises(CommandError, match=r"Apply rbac/read\.yaml there first"):
        make_kubeconfig(fleet, "manager")


async def test_each_example_connects_to_a_worker_once_its_placeholders_are_replaced(fleet):
    sandbox, directory = fleet.sandbox, fleet.directory / "kubeconfigs"
    pair = sandbox.authority.issue_client_certificate("mkgc", "system:masters")
    credential = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "kind": "ExecCredential",
        "status": {"token": sandbox.tokens["mkgc"]},
    }
    plugin = fleet.directory / "plugin"
    plugin.write_text(f"#!/bin/sh\necho '{json.dumps(credential)}'\n")
    plugin.chmod(0o700)
    placeholders = {
        "https://worker.example.com:6443": fleet.get_cluster("worker1").url,
        "BASE64_OF_THE_CA_CERTIFICATE": b64encode(sandbox.authority.certificate).decode(),
        "BASE64_OF_THE_CERTIFICATE": b64encode(pair.certificate).decode(),
        "BASE64_OF_THE_KEY": b64encode(pair.key).decode(),
        "THE_TOKEN": sandbox.tokens["mkgc"],
        "PATH_OF_THE_PLUGIN": str(plugin),
    }
    directory.mkdir()
    for example in EXAMPLES.glob("*.yaml"):
        text = example.read_text()
        for placeholder, value in placeholders.items():
            text = text.replace(placeholder, value)
        (directory / example.name).write_text(text)
        await fleet.register(example.stem, "Not to be used.")

    plan = await fleet.run_mkgc("plan", "-o", "json", "--kubeconfigs", directory)
    reached = {cluster["name"] for cluster in plan.json()["clusters"] if cluster["reachable"]}
    assert reached == {"token", "certificate", "exec", *fleet.workers}, plan.stdout
