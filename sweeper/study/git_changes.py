"""Asks git for the commit that is checked out, and for a patch of what differs from it."""

from __future__ import annotations

import os
import re
import subprocess
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from sweeper.study.layout import StudyFolder

_MOST_FILES = 200
_LARGEST_FILE = 2**20
_CODE = (".py", ".sh", ".yaml", ".yml", ".toml")
"""The untracked files that are taken for code. Others are more likely data or results."""
_NOT_CODE = re.compile(r"(^|/)(\.[^/]+|(site|dist)-packages|node_modules|repeats|wandb|mlruns)/")
_HOLDS_SECRETS = re.compile(
    r"(?i)(^|/)(\.env[^/]*|[._]netrc|\.pgpass|\.pypirc|id_(rsa|ed25519|ecdsa)"
    r"|[^/]*(secret|credential)[^/]*|[^/]*\.(env|pem|key))$"
)
# These overrule the user's own settings, under which the patch might not apply.
_DIFF = (
    *("diff", "--unified=1", "--no-color", "--no-ext-diff", "--no-textconv"),
    *("--src-prefix=a/", "--dst-prefix=b/", "--submodule=short"),
)


@dataclass
class Changes:
    """The paths are from `root`."""

    root: Path
    commit: str | None
    """None in a repository that has no commit yet."""
    patch: bytes = b""
    incomplete: list[str] = field(default_factory=list)
    """The changed files that the patch lacks, or has with `***` in place of a secret."""


class Git:
    """Runs commands that only read, all within one time limit. Another thread may `stop` it."""

    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    def stop(self) -> None:
        self._deadline = 0.0

    def head(self, cwd: Path) -> Changes | None:
        """None outside a repository. Raises OSError if there is no git, or it takes too long."""
        if not (root := self._run(cwd, "rev-parse", "--show-toplevel")):
            return None
        commit = self._run(cwd, "rev-parse", "--verify", "--quiet", "HEAD") or b""
        return Changes(Path(os.fsdecode(root.rstrip(b"\r\n"))), commit.decode().strip() or None)

    def add_changes(
        self, changes: Changes, hide: Callable[[str], str], withheld: Collection[Path]
    ) -> None:
        """`hide` takes the secrets out of a line. Raises OSError if git cannot tell."""
        status = self._run(changes.root, "status", "--porcelain", "-z", "-uall", "--no-renames")
        if status is None:
            raise OSError("git status failed")
        entries = [(each[:2], os.fsdecode(each[3:])) for each in status.split(b"\0") if each]
        is_code = _code_filter(changes.root)
        tracked = [name for state, name in entries if state != b"??"]
        untracked = [name for state, name in entries if state == b"??" and is_code(name)]
        names = dict.fromkeys([*tracked, *sorted(untracked, key=lambda name: name.count("/"))])
        is_new = {*untracked} - {*tracked} if changes.commit else names
        for index, name in enumerate(names):
            file, part, whole = changes.root / name, b"", None
            if index < _MOST_FILES and _may_be_kept(file, name, withheld):
                sides = ("--no-index", "--", os.devnull) if name in is_new else ("HEAD", "--")
                whole = self._run(changes.root, *_DIFF, *sides, name, succeeded=(0, 1))
                part = _without_secrets(whole or b"", hide)
            changes.patch += part
            changes.incomplete += [name] if part != whole else []

    def _run(self, cwd: Path, *arguments: str, succeeded: Collection[int] = (0,)) -> bytes | None:
        # Without the first two options git might rewrite its index, and so lock out the user's.
        options = (
            "--no-optional-locks",
            "-c",
            "diff.autoRefreshIndex=false",
            "--literal-pathspecs",
        )
        with subprocess.Popen(
            ["git", *options, *arguments],
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as git:
            while time.monotonic() < self._deadline:
                try:
                    output, _ = git.communicate(timeout=0.1)
                except subprocess.TimeoutExpired:
                    continue
                return output if git.returncode in succeeded else None
            git.kill()
        raise TimeoutError("git took too long")


def _code_filter(root: Path) -> Callable[[str], bool]:
    is_study = cache(lambda folder: StudyFolder(root / folder).manifest.exists())
    return lambda name: (
        name.endswith(_CODE)
        and not _NOT_CODE.search(name)
        and not any(map(is_study, reversed(Path(name).parents)))
    )


def _may_be_kept(file: Path, name: str, withheld: Collection[Path]) -> bool:
    if _HOLDS_SECRETS.search(name) or file.resolve() in withheld or file.is_dir():
        return False
    return not file.exists() or file.stat().st_size <= _LARGEST_FILE


def _without_secrets(diff: bytes, hide: Callable[[str], str]) -> bytes:
    """A secret outside the added lines leaves the file out, as its patch would not apply."""
    kept = []
    for line in diff.decode(errors="surrogateescape").split("\n"):
        kept.append(hidden := line[:1] + hide(line[1:]))
        is_fixed = not line.startswith("+") or line.startswith("+++ ")
        if (hidden != line and is_fixed) or line.startswith("Binary files "):
            return b""
    return "\n".join(kept).encode(errors="surrogateescape") if len(diff) <= _LARGEST_FILE else b""
