"""Credentials rotate, come from exec plugins, and never leak."""

import asyncio
import json
import os
import sys
from base64 import b64encode

import pytest

from tests.faults.invariants import find_secret_leaks
from tests.faults.steps import ALL_PERMISSIONS, assert_collects_new_job, wait_until_workers_synced
from tests.support.proxy import Proxy, Tunnel
from tests.support.waiting import wait_until

MARKER = "marked0token0f00dfeed"
PLUGIN = """
import json, pathlib, sys
print(pathlib.Path(sys.argv[1]).read_text())
print(pathlib.Path(sys.argv[1]).read_text(), file=sys.stderr)
"""


def build_plugin_user(*command):
    spec = {"apiVersion": "client.authentication.k8s.io/v1", "interactiveMode": "Never"}
    return {"exec": spec | {"command": str(command[0]), "args": list(map(str, command[1:]))}}


def write_plugin_output(path, **status):
    """Write `status` to `path`, and return a kubeconfig user whose plugin prints that file."""
    temporary_path = path.with_suffix(".new")
    temporary_path.write_text(json.dumps({"kind": "ExecCredential", "status": status}))
    temporary_path.replace(path)
    return build_plugin_user(sys.executable, "-Sc", PLUGIN, path)


async def create_account(fleet, client, name):
    """The user name and a token of a new service account with every permission."""
    user = f"system:serviceaccount:{fleet.namespace}:{name}"
    await client.grant(user, ALL_PERMISSIONS)
    return user, await client.request_token(name, fleet.namespace)


def has_bearer_token(token):
    return lambda request: request.headers.get("Authorization") == f"Bearer {token}"


def list_deleting_users(fleet, worker):
    return [write.user for write in fleet.list_writes(worker, user=None)]


async def test_secret_that_is_rotated_is_fetched_again_on_a_401(fleet):
    proxy = await fleet.add_proxy("worker1")
    user, token = await create_account(fleet, fleet.worker1, "next")
    async with fleet.run_daemon() as daemon:
        await wait_until_workers_synced(daemon)
        await fleet.register("worker1", proxy.build_kubeconfig({"token": token}))
        proxy.respond(401, when=has_bearer_token(fleet.sandbox.tokens["mkgc"]))
        await assert_collects_new_job(fleet, "train")
    assert list_deleting_users(fleet, "worker1") == [user] * 2
    assert {r.verb for r in fleet.list_requests("manager") if r.resource == "secrets"} == {"get"}
    assert await find_secret_leaks(fleet, [token]) == []


async def test_as_flag_impersonates_on_the_manager_and_in_worker_contexts(fleet):
    flags = ["--as", "deputy", "--as-group", "system:masters", "--worker-context", "worker1=worker1"]
    proxies = {name: await fleet.add_proxy(name) for name in ("worker1", "worker2")}
    manager = await fleet.add_proxy("manager")
    worker_kubeconfig = fleet.write_yaml("worker1", proxies["worker1"].build_kubeconfig())
    result = await fleet.run_mkgc(
        "plan", *flags, env={"KUBECONFIG": f"{fleet.kubeconfig}{os.pathsep}{worker_kubeconfig}"}
    )
    assert result.code == 0, result.stderr
    users = [
        {r.headers.get("Impersonate-User") for r in proxy.requests} for proxy in (manager, *proxies.values())
    ]
    assert users == [{"deputy"}, {"deputy"}, {None}]


async def test_key_data_under_a_path_key_reaches_no_log_record_or_event(fleet):
    user = {"client-certificate-data": b64encode(b"pem").decode(), "client-key": MARKER}
    directory = fleet.write_yaml(
        "workers/worker2", fleet.get_cluster("worker2").build_kubeconfig(user)
    ).parent
    async with fleet.run_daemon("--kubeconfigs", directory, "--log-level", "debug") as daemon:
        [record] = await daemon.wait_for_records("worker_down")
        await assert_collects_new_job(fleet, "train")
    assert "use client-key-data" in record["error"]
    assert await find_secret_leaks(fleet, [MARKER]) == []


async def test_token_file_and_kubeconfigs_directory_are_reloaded_without_a_restart(fleet):
    manager, worker = fleet.get_cluster("manager"), fleet.get_cluster("worker1")
    (_, first), (rotated, second) = [
        await create_account(fleet, fleet.manager, name) for name in ("one", "two")
    ]
    (token_file := fleet.directory / "token").write_text(first)
    fleet.kubeconfig = fleet.write_yaml("kubeconfig", manager.build_kubeconfig({"tokenFile": "token"}))
    directory = fleet.write_yaml("workers/worker1.yaml", worker.build_kubeconfig()).parent
    pair = fleet.sandbox.authority.issue_client_certificate("by-certificate", "system:masters")
    certificate, key = pair.write(fleet.directory, "client")
    (temporary := fleet.directory / "tmp").mkdir()

    async with fleet.run_daemon(
        "--kubeconfigs", directory, "--leader-elect", env={"TMPDIR": temporary}
    ) as daemon:
        await assert_collects_new_job(fleet, "before")
        token_file.write_text(f"{second}\n")
        user = {"client-certificate": str(certificate), "client-key": str(key)}
        fleet.write_yaml("workers/worker1.yaml", worker.build_kubeconfig(user))
        await wait_until(lambda: fleet.list_requests("worker1", "by-certificate"))
        await wait_until(
            lambda: {"leases", ""} <= {r.resource for r in fleet.list_requests("manager", rotated)}
        )
        await assert_collects_new_job(fleet, "after")
        await wait_until(lambda: list(temporary.iterdir()), [])
    assert list_deleting_users(fleet, "worker1") == ["mkgc"] * 2 + ["by-certificate"] * 2
    assert [r for r in fleet.list_requests("manager", rotated) if r.name.startswith("job-after")]
    assert await find_secret_leaks(fleet, [first, second, pair.key.decode().splitlines()[1]]) == []
    assert len(daemon.list_records("leading")) == 1


async def test_plugin_is_run_again_when_its_credential_expires_or_is_refused(fleet):
    proxy, past = await fleet.add_proxy("worker1"), "2020-01-01T00:00:00Z"
    user, token = await create_account(fleet, fleet.worker1, "next")
    old, new = (
        fleet.sandbox.authority.issue_client_certificate(name, "system:masters") for name in ("old", "new")
    )
    token_output, certificate_output = fleet.directory / "one.json", fleet.directory / "two.json"

    def write_certificate_output(pair, **status):
        return write_plugin_output(
            certificate_output,
            clientCertificateData=pair.certificate.decode(),
            clientKeyData=pair.key.decode(),
            **status,
        )

    fleet.write_yaml(
        "workers/worker1",
        proxy.build_kubeconfig(write_plugin_output(token_output, token=fleet.sandbox.tokens["mkgc"])),
    )
    path = fleet.write_yaml(
        "workers/worker2",
        fleet.get_cluster("worker2").build_kubeconfig(
            write_certificate_output(old, expirationTimestamp=past)
        ),
    )
    original_content = path.read_bytes()
    async with fleet.run_daemon("--kubeconfigs", path.parent) as daemon:
        await wait_until_workers_synced(daemon)
        write_plugin_output(token_output, token=token)
        write_certificate_output(new)
        proxy.respond(401, when=has_bearer_token(fleet.sandbox.tokens["mkgc"]))
        await wait_until(lambda: fleet.list_requests("worker2", "new"))
        await asyncio.gather(
            assert_collects_new_job(fleet, "east"), assert_collects_new_job(fleet, "west", "worker2")
        )
    assert (list_deleting_users(fleet, "worker1"), list_deleting_users(fleet, "worker2")) == (
        [user] * 2,
        ["new"] * 2,
    )
    assert await find_secret_leaks(fleet, [token, new.key.decode().splitlines()[1]]) == []
    assert path.read_bytes() == original_content


def build_proxied_kubeconfig(cluster, **keys):
    """Its server address is not in the cluster's certificate, and is not exempt from proxies."""
    config = cluster.build_kubeconfig(url=f"https://0.0.0.0:{cluster.port}")
    config["clusters"][0]["cluster"] |= {"tls-server-name": "localhost"} | keys
    return config


@pytest.mark.parametrize("proxy_source", ["proxy-url", "HTTPS_PROXY"])
async def test_proxies_server_names_and_merged_files_work_as_with_kubectl(fleet, proxy_source):
    manager, worker1, worker2 = fleet.sandbox.clusters
    (netrc := fleet.directory / "netrc").write_text("default login someone password else\n")
    async with Tunnel() as tunnel:
        url = tunnel.url.replace("//", f"//user:{MARKER}@")
        proxy_keys = {"proxy-url": url} if proxy_source == "proxy-url" else {}
        first = fleet.write_yaml("first", build_proxied_kubeconfig(manager, **proxy_keys))
        second = fleet.write_yaml("second", build_proxied_kubeconfig(worker1, **proxy_keys))
        impersonating = build_proxied_kubeconfig(worker2)
        impersonating["users"][0]["user"] |= {"as": "deputy", "as-groups": ["system:masters"]}
        env = {name: None for name in os.environ if name.lower().endswith("_proxy")}
        env |= {"KUBECONFIG": f"{first}{os.pathsep}{second}", "NETRC": netrc}
        env |= {} if proxy_keys else {"HTTPS_PROXY": url, "NO_PROXY": f"0.0.0.0:{worker2.port}"}
        directory = fleet.write_yaml("workers/worker2", impersonating).parent
        async with fleet.run_daemon(
            "--worker-context", "worker1=worker1", "--kubeconfigs", directory, env=env
        ):
            await asyncio.gather(
                assert_collects_new_job(fleet, "east"), assert_collects_new_job(fleet, "west", "worker2")
            )
    assert tunnel.ports == {manager.port, worker1.port}
    assert all(b64encode(f"user:{MARKER}".encode()).decode() in head for head in tunnel.requests)
    assert not any(fleet.sandbox.tokens["mkgc"] in head for head in tunnel.requests)
    assert '"impersonatedUser":{"username":"deputy"' in worker2.api_audit_log.path.read_text()
    assert await find_secret_leaks(fleet, [MARKER]) == []


async def test_redirect_is_not_followed_so_no_other_server_gets_the_token(fleet):
    proxy = await fleet.add_proxy("worker1")
    async with Proxy(fleet.get_cluster("worker2")) as elsewhere:
        proxy.respond(307, "", {"Location": f"{elsewhere.url}/version"})
        async with fleet.run_daemon() as daemon:
            [down] = await daemon.wait_for_records("worker_down")
    assert "HTTP 307" in down["error"]
    assert elsewhere.connections == 0


async def test_misconfigured_workers_are_each_explained_leak_no_token_and_stop_no_other(fleet):
    cluster, run_marker = fleet.get_cluster("worker2"), fleet.directory / "run-marker"
    (local_token_file := fleet.directory / "local_token_file").write_text(fleet.sandbox.tokens["mkgc"])
    marked, echo = {"token": MARKER}, {"kind": "Status", "message": f"who is {MARKER}?"}
    untrusted = cluster.build_kubeconfig(marked)
    untrusted["clusters"][0]["cluster"]["tls-server-name"] = "another.invalid"
    no_proxy = build_proxied_kubeconfig(
        cluster, **{"proxy-url": f"http://user:{MARKER}@127.0.0.1:{fleet.sandbox.etcd_port}"}
    )
    invalid_pem = b64encode(MARKER.encode()).decode()
    async with Proxy(cluster) as echo_proxy, Proxy(cluster) as html_proxy:
        echo_proxy.respond(500, echo)
        html_proxy.respond(502, f"<html>Authorization: Bearer {MARKER}</html>")
        workers = {
            "wrong": (cluster.build_kubeconfig(marked), "HTTP 401"),
            "echo": (echo_proxy.build_kubeconfig(marked), "who is ***?"),
            "page": (html_proxy.build_kubeconfig(marked), "HTTP 502"),
            "untrusted": (untrusted, "its certificate is not trusted"),
            "no-proxy": (no_proxy, "the proxy responded"),
            "broken": (f"users: [{{user: {{token: {MARKER}", "invalid YAML"),
            "two-lines": (cluster.build_kubeconfig({"token": f"{MARKER}\n{MARKER}"}), "a line break"),
            "bad-key": (
                cluster.build_kubeconfig(
                    {"client-certificate-data": invalid_pem, "client-key-data": invalid_pem}
                ),
                "PEM",
            ),
            "command": (cluster.build_kubeconfig(build_plugin_user("touch", run_marker)), '"exec"'),
            "file": (cluster.build_kubeconfig({"tokenFile": str(local_token_file)}), '"tokenFile"'),
            "keyless": ("", 'has no key "kubeconfig" (found: "config")'),
            "secretless": ("", "does not exist"),
        }
        await asyncio.gather(*(fleet.register(name, config) for name, (config, _) in workers.items()))
        keyless, secretless = (
            {"kind": "Secret", "metadata": {"name": name, "namespace": fleet.kueue_namespace}}
            for name in ("keyless", "secretless")
        )
        await fleet.manager.patch(keyless, {"data": {"kubeconfig": None, "config": invalid_pem}})
        await fleet.manager.delete(secretless)
        async with fleet.run_daemon("--log-level", "debug") as daemon:
            errors = {
                r["cluster"]: r["error"] for r in await daemon.wait_for_records("worker_down", len(workers))
            }
            await assert_collects_new_job(fleet, "train")
            await wait_until(lambda: fleet.manager.list_objects("Event", fleet.namespace))
            pages = [(await daemon.get(path))[1] for path in ("/metrics", "/readyz")]
            assert await daemon.is_ready()
    assert {
        name: errors[name]
        for name, (_, expected_error) in workers.items()
        if expected_error not in errors[name]
    } == {}
    assert not run_marker.exists()
    assert await find_secret_leaks(fleet, [MARKER, invalid_pem]) == []
    assert not any(MARKER in page for page in pages)
