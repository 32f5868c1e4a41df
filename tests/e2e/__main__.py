"""Builds the images, then runs tests/e2e in an isolated environment. Other arguments are passed to pytest."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from mkgc.sandbox.programs import find_program
from tests.e2e import images, isolation
from tests.e2e.node import CNI_DIRECTORY

DEBIAN_PACKAGES = "containerd runc containernetworking-plugins buildah debootstrap busybox-static iproute2"
BUILD_TIMEOUT = 600
TEST_TIMEOUT = 600


def find_missing_requirement():
    programs = ("containerd", "ctr", "runc", "buildah", "debootstrap", "busybox", CNI_DIRECTORY / "bridge")
    if reason := isolation.find_missing_requirement() or images.find_missing_requirement():
        return reason
    if missing := [str(name) for name in programs if not shutil.which(name)]:
        return f"it needs {', '.join(missing)}. On Debian: apt-get install {DEBIAN_PACKAGES}"
    return None


def link_programs(directory):
    """Install missing programs while the network is reachable, and link them all into `directory`."""
    directory.mkdir()
    for name in ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "helm"):
        (directory / name).symlink_to(find_program(name))
    for name in ("kubelet", "kube-scheduler"):
        (directory / name).symlink_to(shutil.which(name) or find_program("kube-apiserver").with_name(name))


def build_images(environment, output_directory):
    """Return the build's exit code. The base image is cached beside the sandbox's programs."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mkgc"
    cached_base = cache_directory / images.BASE_ARCHIVE_NAME
    build_directory = Path(tempfile.mkdtemp(dir=environment.directory))
    if cached_base.exists():
        (build_directory / cached_base.name).symlink_to(cached_base)
    print("Building the images. This takes a few minutes.", flush=True)
    command = [sys.executable, "-m", "tests.e2e.images", build_directory]
    if exit_code := environment.run(command, host_network=True, timeout=BUILD_TIMEOUT):
        return exit_code
    if not cached_base.exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        # Two steps, so that an interrupted copy is never taken for the complete archive.
        (build_directory / cached_base.name).move(cached_base.with_suffix(".partial")).replace(cached_base)
    output_directory.mkdir(parents=True, exist_ok=True)
    for name in images.ARCHIVE_NAMES:
        (build_directory / name).move_into(output_directory)
    return 0


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.e2e", description=__doc__, allow_abbrev=False)
    parser.add_argument("--check", action="store_true", help="only check that this machine can run the test")
    parser.add_argument("--images", type=Path, metavar="DIR", help="keep the images in DIR, and reuse them")
    parser.add_argument("--build-only", action="store_true", help="stop after building the images")
    options, pytest_args = parser.parse_known_args()
    if reason := find_missing_requirement():
        return f"The end-to-end test cannot run here: {reason}."
    if options.check:
        return 0

    with isolation.open_isolation() as environment:
        image_directory = (options.images or environment.directory / "images").absolute()
        has_images = all((image_directory / name).exists() for name in images.ARCHIVE_NAMES)
        if not has_images and (exit_code := build_images(environment, image_directory)):
            return exit_code
        if options.build_only:
            return 0
        program_directory = environment.directory / "bin"
        link_programs(program_directory)
        variables = {
            "E2E_IMAGE_DIRECTORY": str(image_directory),
            "PATH": f"{program_directory}{os.pathsep}{os.environ['PATH']}",
        }
        # Each test continues from the state that the previous one left, so the first failure ends the run.
        flags = ["--exitfirst", "--verbose", "-p", "no:cacheprovider", "-p", "no:hypothesispytest"]
        command = [sys.executable, "-m", "pytest", "tests/e2e", *flags, *pytest_args]
        return environment.run(command, env=variables, timeout=TEST_TIMEOUT)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except subprocess.TimeoutExpired as error:
        sys.exit(f"The end-to-end test timed out after {error.timeout:.0f} s.")
    except KeyboardInterrupt:
        sys.exit(130)
