"""`mkgc plan`."""

import json
import sys
from contextlib import redirect_stdout
from functools import partial
from typing import Annotated, Literal

import msgspec
import yaml
from cyclopts import Parameter

from mkgc.cli.options import AllNamespaces, Filters, SettingsFlags, Switch, build_selection, create_reader
from mkgc.cli.terminal import Terminal
from mkgc.errors import Exit
from mkgc.model import Action, Reason
from mkgc.runtime import tasks
from mkgc.text import escape_control_characters
lazy from mkgc.cli.plan_output import describe_empty_plan, print_coverage, print_plan
lazy from mkgc.diagnostics.plan import Plan, PlanRow, read_plan
lazy from mkgc.diagnostics.plan_document import build_document


def plan(
    *,
    include_live: Annotated[Switch, Parameter(name="--all")] = False,
    all_namespaces: AllNamespaces = False,
    output: Annotated[Literal["table", "wide", "name", "json", "yaml"], Parameter(alias="-o")] = "table",
    exit_code: Switch = False,
    filters: Filters = None,
    settings: SettingsFlags = None,
) -> int:
    """List the mirrors that would be deleted, with the reason for each.

    Parameters
    ----------
    include_live
        Also list the mirrors that are in use.
    output
        Output format. mkgc apply reads json and yaml.
    exit_code
        Exit with 4 if anything is due, held, stranded or anomalous.
    """
    reader = create_reader(settings, all_namespaces)
    selection = build_selection(filters, reader.settings)
    include_live = include_live or Reason.LIVE in selection.reasons
    result = tasks.run(partial(read_plan, reader, selection, include_live=include_live))
    rows = [row for row in result.rows if include_live or row.state != Action.KEEP]
    if output in ("table", "wide"):
        terminal = Terminal()
        print_plan(terminal, result, rows, wide=output == "wide")
        if result.has_changes:
            flags = selection.list_flags()
            flags += [argument for guard in sorted(selection.overrides) for argument in ("--override", guard)]
            terminal.print_verbatim(f"To apply this plan: {result.commands.build_mkgc('apply', *flags)}")
    else:
        _print_machine_readable(result, rows, output)
    return Exit.FINDINGS_PRESENT if exit_code and result.needs_attention else result.exit_code


def _print_machine_readable(plan: Plan, rows: list[PlanRow], output: str) -> None:
    if output == "json":
        # The standard library escapes every control character, and msgspec indents much faster.
        print(msgspec.json.format(json.dumps(build_document(plan, rows))))
    elif output == "yaml":
        yaml.dump(build_document(plan, rows), sys.stdout, yaml.CSafeDumper, sort_keys=False)
    else:
        for mirror in (finding.mirror for row in rows for finding in row.findings):
            kind = ".".join(filter(None, (mirror.resource.kind.lower(), mirror.resource.group)))
            print(escape_control_characters(f"{kind}/{mirror.name}"))
    with redirect_stdout(sys.stderr):
        if output == "name":
            print_coverage(Terminal(), plan)
        if plan.is_empty and plan.selection.list_flags():
            Terminal().print_paragraph(f"mkgc: {describe_empty_plan(plan)}.")
