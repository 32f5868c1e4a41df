import gzip
import random

import pytest

from mkgc.audit.query.follow import IntegerSet
from tests.audit.following import run_follower
from tests.audit.logs import Stream, create_mirror, write_lines
from tests.support.waiting import wait_until


def create_stream(name, *times):
    stream = Stream(f"mkgc-0/{name}")
    for at in times:
        stream.add(at, "deleted", create_mirror())
    return stream


async def test_a_directory_is_followed_through_partial_lines_rotation_and_compression(tmp_path):
    logs, a = tmp_path / "logs", create_stream("A", 1, 3, 5, 6, 7)
    first = write_lines(logs / a.get_file_name(), [*a.lines[:2], a.lines[2][:50]])
    create_stream("B", 2).save(logs)
    with run_follower(tmp_path, logs) as (_, get_printed):
        await wait_until(get_printed, ["A1", "B1", "A2"])
        with first.open("ab") as file:
            file.write(a.lines[2][50:])
        await wait_until(get_printed, ["A1", "B1", "A2", "A3"])
        write_lines(tmp_path / "packed", [gzip.compress(first.read_bytes())]).rename(f"{first}.gz")
        first.unlink()
        a.save(logs, 4)
        await wait_until(get_printed, ["A1", "B1", "A2", "A3", "A4", "A5"])


async def test_a_file_that_is_truncated_and_rewritten_is_read_from_its_start(tmp_path):
    a = create_stream("A", 1, 2, 3)
    log = write_lines(tmp_path / "log", a.lines[:2])
    with run_follower(tmp_path, log, "--job", "train") as (_, get_printed):
        await wait_until(get_printed, ["A1", "A2"])
        write_lines(log, a.lines[2:])
        await wait_until(get_printed, ["A1", "A2", "A3"])


@pytest.mark.parametrize("closed", [False, True])
async def test_a_pipe_is_followed_until_it_closes_or_sigint(closed, tmp_path):
    a = create_stream("A", 1, 2).add(3, "stopped")
    with run_follower(tmp_path, "-", "--event", "deleted") as (process, get_printed):
        process.stdin.write(a.lines[0])
        await wait_until(get_printed, ["A1"])
        process.stdin.write(b"".join(a.lines))
        await wait_until(get_printed, ["A1", "A2"])
        if closed:
            process.stdin.close()
            await wait_until(process.poll, 0)


@pytest.mark.parametrize("seed", range(10))
def test_integer_set_behaves_like_a_set(seed):
    rng, seen, plain = random.Random(seed), IntegerSet(), set()
    for number in rng.choices(range(60), k=200):
        assert seen.add(number) == (number not in plain)
        plain.add(number)
