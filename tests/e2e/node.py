"""A Kubernetes node for one sandbox cluster: containerd, a kubelet, and the controllers that pods need."""

import json
import shlex
from pathlib import Path

import yaml

from mkgc.sandbox.processes import get_free_port
from tests.e2e.images import BUSYBOX_IMAGE
from tests.e2e.isolation import STATE_DIRECTORIES, build_tmpfs_commands, create_cgroups, format_script

CNI_DIRECTORY = Path("/usr/lib/cni")
# Assigned to `lo` in the test's network namespace, for the API servers and the kubelets. It is the address of
# the `kubernetes` Service, so that pods reach the manager without kube-proxy.
HOST_ADDRESS = "10.96.0.1"

# The sandbox runs the Job controller and the garbage collector itself.
_CONTROLLERS = (
    "statefulset,disruption,serviceaccount,root-ca-cert-publisher,persistentvolume-binder,pvc-protection"
)

_CONTAINERD_CONFIG = """
version = 2
# These would load kernel modules, or write to /opt.
disabled_plugins = [
  "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.btrfs",
  "io.containerd.snapshotter.v1.devmapper",
  "io.containerd.snapshotter.v1.zfs",
  "io.containerd.internal.v1.opt",
]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{sandbox_image}"
disable_apparmor = true
restrict_oom_score_adj = true
cni = {{bin_dir = "{cni_directory}", conf_dir = "{directory}"}}
"""


def _build_network_config(index):
    bridge = {
        "type": "bridge",
        "bridge": f"pods{index}",
        "isDefaultGateway": True,
        "ipam": {"type": "host-local", "subnet": f"10.244.{index}.0/24"},
    }
    return {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}


def _build_kubelet_config(name, directory):
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": HOST_ADDRESS,
        "port": get_free_port(),
        "healthzPort": 0,
        # Only processes in the test's network namespace can connect.
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupDriver": "cgroupfs",
        "cgroupRoot": f"/{name}",
        "failCgroupV1": False,
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "enforceNodeAllocatable": [],
        "evictionHard": {"memory.available": "0%", "nodefs.available": "0%", "imagefs.available": "0%"},
        "imageGCHighThresholdPercent": 100,
        "makeIPTablesUtilChains": False,
        "resolvConf": "",
        "volumePluginDir": str(directory / "volume-plugins"),
    }


def start_node(cluster, index, image_archives):
    """Start a node named after `cluster`, without waiting for it. `index` selects its pod subnet."""
    sandbox, name = cluster.sandbox, cluster.name
    directory = sandbox.directory / f"{name}-node"
    directory.mkdir()
    kubeconfig = sandbox.write(f"{name}-node-kubeconfig.yaml", cluster.build_kubeconfig("controllers"))
    (directory / "pods.conflist").write_text(json.dumps(_build_network_config(index)))
    (directory / "kubelet.yaml").write_text(yaml.safe_dump(_build_kubelet_config(name, directory)))
    (directory / "containerd.toml").write_text(
        _CONTAINERD_CONFIG.format(
            sandbox_image=BUSYBOX_IMAGE, cni_directory=CNI_DIRECTORY, directory=directory
        )
    )
    create_cgroups(name)

    containerd = shlex.join(["containerd", f"--config={directory}/containerd.toml"])
    kubelet_flags = [f"--kubeconfig={kubeconfig}", f"--hostname-override={name}"]
    script = format_script(
        [
            # Private state directories let every node use the default paths.
            *build_tmpfs_commands(*STATE_DIRECTORIES),
            ["mount", "--no-mtab", "--make-rshared", "/"],
            ["sh", "-c", f"{containerd} & until ctr version >/dev/null 2>&1; do sleep 0.2; done"],
            *(["ctr", "--namespace=k8s.io", "images", "import", archive] for archive in image_archives),
            [
                "exec",
                "kubelet",
                f"--config={directory}/kubelet.yaml",
                *kubelet_flags,
                f"--node-ip={HOST_ADDRESS}",
            ],
        ]
    )
    sandbox.processes.spawn(
        f"{name}-node", "unshare", "--mount", "sh", "-c", script, env={"TMPDIR": "/var/tmp"}
    )

    common_flags = [f"--kubeconfig={kubeconfig}", "--leader-elect=false", "--secure-port=0"]
    sandbox.processes.spawn(f"{name}-scheduler", "kube-scheduler", *common_flags)
    sandbox.processes.spawn(
        f"{name}-node-controllers",
        "kube-controller-manager",
        *common_flags,
        f"--controllers={_CONTROLLERS}",
        "--root-ca-file=ca.crt",
        "--pvclaimbinder-sync-period=1s",
        f"--flex-volume-plugin-dir={directory}/volume-plugins",
    )
