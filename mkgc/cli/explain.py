"""`mkgc explain`."""

import re
from contextlib import suppress
from functools import partial
from typing import Annotated

from cyclopts import Parameter

from mkgc.cli.options import AllNamespaces, SettingsFlags, create_reader
from mkgc.cli.terminal import Terminal
from mkgc.errors import MkgcError, SettingsError
from mkgc.kinds import JOB_KINDS, WORKLOAD
from mkgc.runtime import tasks
from mkgc.text import quote_name
lazy from mkgc.cli.explain_output import print_explanation
lazy from mkgc.diagnostics.explain import ObjectQuery, read_explanation

_NAMESPACE = re.compile(r"[a-z0-9][-a-z0-9]{0,62}")
_NAME = re.compile(r"[a-z0-9][-a-z0-9.]{0,252}")
_KINDS_BY_ALIAS = {"wl": WORKLOAD.kind, "kwl": WORKLOAD.kind, "po": "Pod", "sts": "StatefulSet"} | {
    f"{name}{suffix}": resource.kind
    for resource in (WORKLOAD, *JOB_KINDS.values())
    for name in (resource.kind.lower(), resource.plural)
    for suffix in ("", f".{resource.group}")
}


def explain(
    target: Annotated[str, Parameter(name="NS/NAME")],
    /,
    *,
    all_namespaces: AllNamespaces = False,
    settings: SettingsFlags = None,
) -> int:
    """Show the state of one Workload or job on every cluster.

    Parameters
    ----------
    target
        A Workload or a job: NAMESPACE/NAME, KIND/NAME or NAME. The default is all namespaces, or --namespace.
    """
    reader = create_reader(settings, all_namespaces)
    *preferred_queries, query = parse_target(target, reader.settings.namespace)
    explanation = None
    for preferred_query in preferred_queries:
        with suppress(MkgcError):
            if (result := tasks.run(partial(read_explanation, reader, preferred_query))).is_found:
                query, explanation = preferred_query, result
    explanation = explanation or tasks.run(partial(read_explanation, reader, query))
    print_explanation(Terminal(), query, explanation)
    return explanation.plan.exit_code


def parse_target(target: str, namespaces: list[str]) -> list[ObjectQuery]:
    """Return the interpretations of `target` in order of precedence: `job` may be a namespace or a kind."""
    prefix, _, name = target.strip().rpartition("/")
    kind, is_namespace = _KINDS_BY_ALIAS.get(prefix.lower()), _NAMESPACE.fullmatch(prefix)
    if not _NAME.fullmatch(name) or (prefix and not (kind or is_namespace)):
        raise SettingsError(
            f"{quote_name(target)} is not NAMESPACE/NAME or KIND/NAME, such as ml/train or job/train."
        )
    queries = [ObjectQuery(prefix, name)] if is_namespace and (prefix in namespaces or not namespaces) else []
    if kind or not prefix:
        queries.append(ObjectQuery(namespaces[0] if len(namespaces) == 1 else None, name, kind or ""))
    if not queries:
        raise SettingsError(
            f"{quote_name(prefix)} is neither a known kind nor in --namespace {','.join(namespaces)}. "
            f"Pass only the name: {name}"
        )
    return queries
