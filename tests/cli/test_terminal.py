import random
import re

import pytest

from mkgc.cli.plan_output import HEADINGS
from mkgc.cli.terminal import RED, Terminal

ROW = [
    "delete",
    "rejected",
    "5m",
    "worker1",
    "ml",
    "job-train-5f2c1",
    "Job/train",
    "it was refused " * 9 + ".",
]


@pytest.fixture
def render_table(monkeypatch, capsys):
    def render(rows, **env):
        for name in ("COLUMNS", "NO_COLOR", "FORCE_COLOR"):
            monkeypatch.delenv(name, raising=False)
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        Terminal().print_table(HEADINGS, rows, {"delete": RED})
        return capsys.readouterr().out

    return render


@pytest.mark.parametrize("seed", range(20))
def test_table_fits_80_columns_and_truncates_no_name(render_table, seed):
    generator = random.Random(seed)

    def generate_name():
        return "".join(generator.choices("abc-", k=generator.choice([2, 8, 15, 30, 63, 76, 253])))

    rows = [
        [*ROW[:3], *(f"{generate_name()}"[:-1] + "z" for _ in range(4)), ROW[-1]]
        for _ in range(generator.randint(1, 6))
    ]
    text = render_table(rows, COLUMNS="80")
    assert {cell for row in rows for cell in row[:-1]} <= set(text.split())
    assert [line for line in text.splitlines() if len(line) > 80 and len(line.split()) > 1] == []


def test_one_long_name_moves_only_its_own_row(render_table):
    long_row = [*ROW[:5], "w" * 60, "Job/long", "why"]
    assert render_table([[*ROW[:-1], "why"], long_row], COLUMNS="70").splitlines() == [
        "ACTION  REASON    AGE  WORKER   NAMESPACE  WORKLOAD         JOB",
        "delete  rejected  5m   worker1  ml         job-train-5f2c1  Job/train",
        "    why",
        "delete  rejected  5m   worker1  ml",
        "    workload:",
        f"    {'w' * 60}",
        "    job: Job/long",
        "    why",
    ]


def test_pipe_gets_a_plain_line_for_each_row(render_table):
    _, line = render_table([ROW]).splitlines()
    assert re.split("  +", line) == ROW


def test_no_color_overrides_force_color(render_table):
    assert "\x1b[31mdelete" in render_table([ROW], FORCE_COLOR="1")
    assert "\x1b" not in render_table([ROW], FORCE_COLOR="1", NO_COLOR="1")
