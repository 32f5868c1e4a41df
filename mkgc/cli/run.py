"""`mkgc run`."""

import sys
from typing import Annotated

from cyclopts import Parameter

from mkgc.errors import Exit
from mkgc.runtime import tasks
from mkgc.settings import Settings
from mkgc.telemetry import logs
from mkgc.text import escape_control_characters
lazy from mkgc.app import App
lazy from mkgc.daemon import run_daemon
lazy from mkgc.single_pass import run_single_pass


def run(*, settings: Annotated[Settings | None, Parameter(name="*")] = None) -> Exit:
    """Collect garbage, as a daemon or once. A dry run unless --no-dry-run is given."""
    resolved = settings or Settings()
    is_quiet = resolved.once and "log_level" not in resolved.model_fields_set
    logs.configure("warning" if is_quiet else resolved.log_level, resolved.log_format)

    async def collect() -> Exit:
        if not resolved.once:
            await run_daemon(resolved)
            return Exit.SUCCESS
        outcome = await run_single_pass(App(resolved))
        logs.flush()
        print(
            *map(escape_control_characters, outcome.format_summary(resolved.dry_run)),
            sep="\n",
            file=sys.stderr,
        )
        return outcome.exit_code

    try:
        return tasks.run(collect)
    finally:
        logs.flush()
