"""Inspects the containers' processes, whose PID namespaces are children of the test's."""

import os
import time
from contextlib import suppress
from pathlib import Path


def list_processes(*arguments):
    """Return the /proc directories of the processes whose command lines contain all `arguments`."""
    directories = []
    for directory in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if set(arguments) <= set((directory / "cmdline").read_text().split("\0")):
                directories.append(directory)
    return directories


def find_replica_process(pod_name):
    """Return the /proc directory of `mkgc run` in the pod, or None."""
    for directory in list_processes("run", "/etc/mkgc/settings/settings.yaml"):
        with suppress(OSError):
            if f"HOSTNAME={pod_name}" in (directory / "environ").read_text().split("\0"):
                return directory
    return None


def get_pod_address(directory):
    """The kubelet writes it to /etc/hosts before the container starts, and to the pod's status later."""
    return (directory / "root/etc/hosts").read_text().splitlines()[-1].split()[0]


def get_age_and_cpu_seconds(directory):
    fields = (directory / "stat").read_text().rpartition(")")[2].split()
    user_time, system_time, start_time = (int(fields[i]) / os.sysconf("SC_CLK_TCK") for i in (11, 12, 19))
    return time.clock_gettime(time.CLOCK_BOOTTIME) - start_time, user_time + system_time
