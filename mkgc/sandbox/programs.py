"""Finds the programs that the sandbox and the tests run, and installs those that are missing."""

import fcntl
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from mkgc.errors import MkgcError

# 1.34 is the tested release, but it has no build for linux-aarch64.
_KUBERNETES_VERSIONS = ("1.34.*", ">=1.34")
# Program -> its conda-forge package, and the accepted versions in order of preference.
PACKAGES = {
    "etcd": ("etcd", ("3.*",)),
    "kube-apiserver": ("kubernetes-server", _KUBERNETES_VERSIONS),
    "kube-controller-manager": ("kubernetes-server", _KUBERNETES_VERSIONS),
    "kubectl": ("kubernetes-client", _KUBERNETES_VERSIONS),
    "helm": ("kubernetes-helm", ("*",)),
    "kustomize": ("kustomize", ("*",)),
    "jq": ("jq", ("*",)),
    "prometheus": ("prometheus", ("*",)),
}


def find_program(name: str) -> Path:
    """Find `name` in KUBEBUILDER_ASSETS or PATH, or else in the user's cache, installing it on first use."""
    directories = filter(None, (os.environ.get("KUBEBUILDER_ASSETS"), os.environ.get("PATH")))
    if found := shutil.which(name, path=os.pathsep.join(directories)):
        return Path(found).absolute()
    package, versions = PACKAGES[name]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "mkgc"
    prefix = cache / f"{package}-{versions[0]}".rstrip("-.*")
    if not (prefix / ".complete").exists():
        try:
            _install_program(name, [f"{package} {version}" for version in versions], prefix)
        except OSError as error:
            raise MkgcError(
                f"cannot install {name} in {cache}: {error.strerror}.\n"
                "Set XDG_CACHE_HOME to a writable directory."
            ) from None
    return prefix / "bin" / name


def _install_program(name: str, specs: list[str], prefix: Path) -> None:
    alternative = f"put {name} on PATH or in the directory KUBEBUILDER_ASSETS"
    if not find_spec("rattler"):
        raise MkgcError(
            f"{name} is not installed, and neither is py-rattler, which would download it.\n"
            f'Install mkgc with its "demo" extra, or {alternative}.'
        )
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with (prefix.parent / "install.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (prefix / ".complete").exists():
            return
        # Remove the files of an interrupted installation.
        shutil.rmtree(prefix, ignore_errors=True)
        print(f"Installing {name} from conda-forge in {prefix}", file=sys.stderr, flush=True)
        # A subprocess exits on SIGINT and has its own event loop. It inherits the lock.
        installer = subprocess.run(
            [sys.executable, "-m", "mkgc.sandbox.installer", prefix, *specs],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            pass_fds=[lock.fileno()],
        )
        if not (prefix / ".complete").exists():
            cause = installer.stdout.strip() or f"the installer exited with code {installer.returncode}"
            raise MkgcError(
                f"cannot install {name} from conda-forge: {cause}\nCheck the network, or {alternative}."
            )
