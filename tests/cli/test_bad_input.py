import asyncio

import pytest

from mkgc.sandbox.crds import build_kueue_crds
from tests.cli.output import unwrap_text
from tests.support.commands import run_mkgc

COMMANDS = [("plan",), ("explain", "ml/train"), ("doctor",)]


async def run_each_command(fleet, *flags):
    results = await asyncio.gather(*(fleet.run_mkgc(*command, *flags) for command in COMMANDS))
    return [(result.code, unwrap_text(result.stdout + result.stderr)) for result in results]


@pytest.mark.parametrize(
    ("args", "env", "expected"),
    [
        (["plan"], {"KUBECONFIG": "missing"}, "no kubeconfig at missing. Pass --kubeconfig"),
        (["doctor", "--context", "manger"], {}, 'has no context "manger"'),
        (["explain", "ml/train", "--grace", "15"], {}, '"15" is not a duration'),
        (["plan"], {"MKGC_GRACCE": "1s"}, "Did you mean MKGC_GRACE?"),
        (["plan", "--clusterr", "a"], {}, "--cluster"),
        (["plan", "-o", "xml"], {}, "yaml"),
        (["explain"], {}, "NS/NAME"),
        (["explain", "ml/Job/train"], {}, "such as ml/train"),
        (["explain", "other/train", "-n", "ml"], {}, '"other" is neither a known kind nor in --namespace ml'),
        (["plan", "ml/sweep"], {}, 'unexpected argument "ml/sweep"'),
        (["aply"], {}, 'unknown command "aply". Did you mean "apply"?'),
        (["plan", "--reason", "rejectd"], {}, 'Did you mean "rejected"?'),
        (["apply", "--override", "keep"], {}, "is not one of breaker, rollback, duplicate"),
        (["apply", "--override", "duplicate", "--job", "train"], {}, "needs --job, and one --cluster"),
        (["apply", "--yes", "--job", ""], {}, "--job: the name is empty"),
        (["apply"], {}, "not a terminal. Pass --yes"),
        (["apply", "ml/sweep"], {}, "To select a job by name, pass --job"),
    ],
)
async def test_invalid_arguments_are_named(args, env, expected, tmp_path):
    result = await run_mkgc(*args, env=env, cwd=tmp_path)
    assert (result.code, result.stdout) == (2, "")
    assert expected in result.stderr


async def test_secret_without_its_key_stops_only_that_worker(fleet):
    secret = await fleet.manager.get("Secret", "worker2", fleet.kueue_namespace)
    await fleet.manager.patch(secret, {"data": {"kubeconfig": None, "config": secret["data"]["kubeconfig"]}})
    for code, text in await run_each_command(fleet):
        assert code == 3
        assert 'has no key "kubeconfig" (found: "config")' in text


async def test_unknown_worker_or_origin_is_a_bad_setting(fleet):
    for code, text in await run_each_command(fleet, "--cluster", "worker"):
        assert code == 2
        assert 'no MultiKueueCluster "worker". Did you mean' in text
    for code, text in await run_each_command(fleet, "--kueue-configmap", "other"):
        assert code == 2
        assert "origin is unknown" in text


async def test_manager_that_is_unreachable_or_has_no_kueue_fails(fleet):
    proxy = await fleet.add_proxy("manager")
    proxy.refuse()
    for code, text in await run_each_command(fleet):
        assert code == 1
        assert f"cannot reach {proxy.url}" in text

    await proxy.restore()
    await fleet.manager.uninstall(
        crd for crd in build_kueue_crds() if crd["spec"]["names"]["kind"] == "AdmissionCheck"
    )
    for code, text in await run_each_command(fleet):
        assert code == 1
        assert "Kueue is not installed" in text


async def test_worker_used_as_the_manager_is_not_reported_as_a_clean_fleet(fleet):
    await fleet.worker1.create_namespace(fleet.kueue_namespace)
    configmap = await fleet.manager.get("ConfigMap", "kueue-manager-config", fleet.kueue_namespace)
    metadata = {"name": "kueue-manager-config", "namespace": fleet.kueue_namespace}
    await fleet.worker1.apply(configmap | {"metadata": metadata})
    for command in (["plan"], ["apply", "--yes", "--audit-log", fleet.directory]):
        refused = await fleet.run_mkgc(*command, "--context", "worker1")
        assert (refused.code, "is not a MultiKueue manager" in refused.stderr) == (2, True)

    plan, explain, doctor = await run_each_command(fleet, "--context", "worker1", "--origin", fleet.origin)
    for _, text in (plan, explain, doctor):
        assert "no MultiKueueCluster" in text
        assert "no garbage" not in text
    assert doctor[0] == 1
