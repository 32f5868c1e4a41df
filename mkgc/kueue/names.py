"""Kueue's labels, annotations and kinds."""

from mkgc.kinds import WORKLOAD

GROUP = WORKLOAD.group

ADMISSION_CHECK = (GROUP, "AdmissionCheck")
LOCAL_QUEUE = (GROUP, "LocalQueue")
MULTIKUEUE_CLUSTER = (GROUP, "MultiKueueCluster")
MULTIKUEUE_CONFIG = (GROUP, "MultiKueueConfig")

MULTIKUEUE = f"{GROUP}/multikueue"
"""The `controllerName` of its checks, and the `managedBy` of its jobs."""

ELASTIC = f"{GROUP}/elastic-job"
IS_GROUP = f"{GROUP}/is-group-workload"
JOB_OWNER_GVK = f"{GROUP}/job-owner-gvk"
JOB_OWNER_NAME = f"{GROUP}/job-owner-name"
ORIGIN = f"{GROUP}/multikueue-origin"
ORIGIN_UID = f"{GROUP}/multikueue-origin-uid"
POD_GROUP = f"{GROUP}/pod-group-name"
PREBUILT = f"{GROUP}/prebuilt-workload-name"
QUEUE_NAME = f"{GROUP}/queue-name"
REPLACEMENT_FOR = f"{GROUP}/workload-slice-replacement-for"
RESOURCE_IN_USE = f"{GROUP}/resource-in-use"
POD_WORKLOAD = f"{GROUP}/workload"
