"""Builds the test's images without a registry: `python -m tests.e2e.images OUTPUT_DIRECTORY`.

It mounts file systems and creates device files, so the launcher runs it in an `Isolation`.
"""

import platform
import shutil
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

from mkgc import __version__

MKGC_REPOSITORY = "localhost/mkgc"
BUSYBOX_IMAGE = "localhost/busybox:e2e"
ARCHIVE_NAMES = ("mkgc.tar", "busybox.tar")
BASE_ARCHIVE_NAME = f"e2e-base-python-{platform.python_version()}.tar"

_BASE_IMAGE = "localhost/python:e2e"
_CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
_PYTHON_PREFIX = Path(sys.base_prefix).resolve()
# The shared libraries that a Python built on this distribution loads.
_BASE_PACKAGES = "ca-certificates,libffi8,libsqlite3-0"


def find_missing_requirement():
    """Return the reason why the images cannot be built on this machine, or None."""
    if _PYTHON_PREFIX in (Path("/usr"), Path("/usr/local")):
        return f"it copies Python into the base image, and needs one outside {_PYTHON_PREFIX}, such as uv's"
    return None


def run_program(*argv):
    """Return the program's standard output, or exit with all of its output if it fails."""
    result = subprocess.run(argv, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{argv[0]} exited with code {result.returncode}:\n{result.stdout}{result.stderr}")
    return result.stdout.strip()


def run_buildah(*args):
    return run_program("buildah", "--storage-driver=vfs", *args)


def create_image(name, root_directory, *config_flags):
    container = run_buildah("from", "scratch")
    run_buildah("add", container, root_directory, "/")
    run_buildah("config", *config_flags, container)
    run_buildah("commit", "--rm", container, name)


def build_base_image(root_directory):
    """An equivalent of python:slim: a minimal Debian, and this Python without its bytecode."""
    suite = platform.freedesktop_os_release()["VERSION_CODENAME"]
    run_program("debootstrap", "--variant=minbase", f"--include={_BASE_PACKAGES}", suite, root_directory)
    shutil.rmtree(root_directory / "var/cache/apt")
    shutil.copytree(
        _PYTHON_PREFIX,
        root_directory / _PYTHON_PREFIX.relative_to("/"),
        symlinks=True,
        ignore=shutil.ignore_patterns("__pycache__", "site-packages", "*.a", "include", "share"),
    )
    variables = [f"--env=PATH={_PYTHON_PREFIX}/bin:/usr/bin:/bin", f"--env=PIP_CERT={_CA_BUNDLE}"]
    create_image(_BASE_IMAGE, root_directory, *variables)


def build_busybox_image(root_directory):
    """Serves as the pod sandbox, as the jobs, and as the init container."""
    (root_directory / "bin").mkdir()
    shutil.copy(shutil.which("busybox"), root_directory / "bin")
    for name in ("sh", "sleep", "cp", "chmod"):
        (root_directory / "bin" / name).symlink_to("busybox")
    root_directory.chmod(0o755)
    create_image(BUSYBOX_IMAGE, root_directory, "--env=PATH=/bin", "--cmd=sleep 86400")


def build_images(output_directory):
    """Build the Containerfile of the working directory. An existing BASE_ARCHIVE_NAME is reused."""
    base_archive = output_directory / BASE_ARCHIVE_NAME
    if base_archive.exists():
        run_buildah("pull", f"docker-archive:{base_archive}")
    else:
        build_base_image(Path(tempfile.mkdtemp()) / "root")
        run_buildah("push", _BASE_IMAGE, f"docker-archive:{base_archive}:{_BASE_IMAGE}")
    build_busybox_image(Path(tempfile.mkdtemp()))

    mkgc_image = f"{MKGC_REPOSITORY}:{__version__}"
    # pip must trust what this machine trusts, for example a proxy's certificate authority.
    ca_volume = f"--volume={ssl.get_default_verify_paths().cafile or _CA_BUNDLE}:{_CA_BUNDLE}:ro"
    flags = ["--isolation=chroot", "--pull-never", ca_volume, f"--build-arg=BASE_IMAGE={_BASE_IMAGE}"]
    run_buildah("build", *flags, f"--tag={mkgc_image}", ".")
    for image, archive_name in zip((mkgc_image, BUSYBOX_IMAGE), ARCHIVE_NAMES, strict=True):
        run_buildah("push", image, f"docker-archive:{output_directory / archive_name}:{image}")


if __name__ == "__main__":
    build_images(Path(sys.argv[1]))
