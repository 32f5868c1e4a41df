"""The table of commands. Each is imported only when it runs, since its libraries take half a second."""

from inspect import cleandoc

from cyclopts import App, CycloptsError, Parameter, UnknownCommandError, UnusedCliTokensError

from mkgc import __version__
from mkgc.text import quote_name, suggest_name

# Each command's summary, and the epilogue of its --help.
COMMANDS = {
    "run": (
        "Collect garbage, as a daemon or once. A dry run unless --no-dry-run is given.",
        """
        Each flag is also a variable (MKGC_GRACE=30s) and a key of the --config file.

        Examples:
          mkgc run --once --no-dry-run --audit-log audit/
          mkgc run --config mkgc.yaml
        """,
    ),
    "plan": (
        "List the mirrors that would be deleted, with the reason for each.",
        """
        It writes to no cluster. The exit code is 3 if a worker could not be read.

        Examples:
          mkgc plan --context manager
          mkgc plan -n ml --worker-context gpu-east=my-east -o json > plan.json
        """,
    ),
    "apply": (
        "Delete exactly the mirrors of a plan, and release their quota.",
        """
        The exit code is 1 if a planned object remains. Audit records are written to
        $XDG_STATE_HOME/mkgc, or to --audit-log DIR.

        Examples:
          mkgc apply -n ml --job sweep
          mkgc apply plan.json
          mkgc apply --cluster gpu-east --override breaker
        """,
    ),
    "explain": (
        "Show the state of one Workload or job on every cluster.",
        """
        Examples:
          mkgc explain job/train -n ml
          mkgc explain ml/job-train-5f2c1
        """,
    ),
    "audit": (
        "Query audit logs.",
        """
        Examples:
          mkgc audit logs/ --summary --group-by namespace
          mkgc audit logs/ -o html > report.html
        """,
    ),
    "doctor": (
        "Check Kueue and every worker, and print the fix for each problem.",
        """
        It also accepts the flags of mkgc run, and checks the permissions that they need.
        These include the permissions to delete, unless --dry-run is given.

        Examples:
          mkgc doctor --context manager
          mkgc doctor --dry-run --once    # only what plan and explain need
        """,
    ),
    "demo": (
        "Start a manager and two workers on loopback, and collect a rejected job.",
        """
        Example:
          mkgc demo --keep
        """,
    ),
    "completion": (
        "Print the shell completion script.",
        """
        Examples:
          source <(mkgc completion bash)
          mkgc completion zsh > "${fpath[1]}/_mkgc"
          mkgc completion fish > ~/.config/fish/completions/mkgc.fish
        """,
    ),
}

app = App(
    name="mkgc",
    help="A garbage collector for Kueue's MultiKueue.",
    help_epilogue="Examples:\n  mkgc demo\n  mkgc plan --context manager",
    help_format="plaintext",
    version=f"mkgc {__version__}",
    default_parameter=Parameter(negative_iterable=(), negative_none=()),
    result_action="return_value",
)
for index, (name, (summary, epilogue)) in enumerate(COMMANDS.items()):
    app.command(
        f"mkgc.cli.{name}:{name}", name=name, help=summary, help_epilogue=cleandoc(epilogue), sort_key=index
    )


@app.command(name="version", sort_key=len(COMMANDS), help_epilogue="")
def print_version() -> None:
    """Print the version of mkgc."""
    print(app.version)


def describe_usage_error(error: CycloptsError) -> str:
    argument = error.unused_tokens[0] if error.unused_tokens else ""
    if isinstance(error, UnknownCommandError) and argument:
        hint = suggest_name(argument, [*COMMANDS, "version"]) or " mkgc --help lists the commands."
        return f"unknown command {quote_name(argument)}.{hint}"
    if isinstance(error, UnusedCliTokensError):
        command = " ".join(["mkgc", *(error.command_chain or ())])
        return f"unexpected argument {quote_name(argument)}. See {command} --help."
    return str(error)
