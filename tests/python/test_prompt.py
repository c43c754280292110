"""The shell's prompt, on a pseudo-terminal."""

import os
from pathlib import Path

import pexpect

UP_ARROW = "\x1b[A"


def start(shell: Path, home: Path) -> pexpect.spawn:
    environment = {**os.environ, "HOME": str(home), "TERM": "xterm"}
    prompt = pexpect.spawn(str(shell), env=environment, encoding="utf-8", timeout=30)
    prompt.expect_exact("> ")
    return prompt


def enter(prompt: pexpect.spawn, line: str, *replies: str) -> None:
    prompt.sendline(line)
    for reply in replies:
        prompt.expect_exact(reply)


def leave(prompt: pexpect.spawn) -> None:
    prompt.sendeof()
    prompt.expect(pexpect.EOF)
    assert prompt.wait() == 0


def test_statements_span_lines_and_failures_are_survived(shell: Path, tmp_path: Path) -> None:
    prompt = start(shell, tmp_path)
    enter(prompt, "SELECT absent;", "Error: ", "> ")
    enter(prompt, "SELECT length('a;", ". ")
    enter(prompt, "b') * 1000 AS n;", "| 4000 |", "1 row in ", "> ")
    enter(prompt, "SELECT * FROM range(150);", "50 more not shown", "150 rows in ", "> ")
    leave(prompt)


def test_a_long_statement_shows_progress_and_can_be_cancelled(shell: Path, tmp_path: Path) -> None:
    prompt = start(shell, tmp_path)
    enter(prompt, "SELECT sum(sin(value)) FROM range(1000000000000000);", "Running for ")
    prompt.sendintr()
    prompt.expect_exact("Cancelled")
    prompt.expect_exact("> ")
    enter(prompt, "SELECT 6 * 7 AS n;", "| 42 |", "> ")
    leave(prompt)


def test_history_outlives_the_process(shell: Path, tmp_path: Path) -> None:
    for line in ("SELECT 6 * 7 AS n;", UP_ARROW):
        prompt = start(shell, tmp_path)
        enter(prompt, line, "| 42 |", "> ")
        leave(prompt)
