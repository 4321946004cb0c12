"""Notes what a trial's Python does that its results may depend on, for `trial/findings.py`.

That is: which of the user's modules it runs, which files it reads that another trial may have
written, and which flags argparse leaves over. Any Python that a command starts imports this. That
may be an old one in another environment, so only the standard library is used.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import stat
import sys
from typing import Any

FEED_VARIABLE = "SWEEPER_WATCH_FEED"
"""Names the file, in the study's `.run` folder, to which each process adds a line for each note."""

_WORKERS = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_OURS = _WORKERS, os.path.join(os.path.dirname(os.path.dirname(_WORKERS)), "sweeper")
"""Sweeper's own packages, which are not among the libraries if it is run from a clone."""
_MOST_FILES = 2000
_SAMPLE = 2**16
_NOT_THE_USERS = re.compile(r"[/\\](site|dist)-packages[/\\]|^/(proc|sys|dev|etc|usr)/|^<")
_OF_A_TOOL = re.compile(r"(?i)(^|[/\\])(\.[^./\\]|wandb|mlruns|torchinductor)|cache|\.lock$")
_DATA = re.compile(r"(?i)\.(pyc?|so|jpe?g|png|bmp|webp|tiff?|wav|flac|mp[34]|ogg|arrow|parquet)$")
STATE = re.compile(r"(?i)checkpoint|ckpt|last|latest|resume|weights|\.(pth?|safetensors)$")


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def sample_of(path: str, size: int) -> bytes:
    """The start and the end of the file's first `size` bytes."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        start = os.read(descriptor, min(size, _SAMPLE))
        os.lseek(descriptor, end := max(len(start), size - _SAMPLE), os.SEEK_SET)
        return start + os.read(descriptor, size - end)
    finally:
        os.close(descriptor)


def install() -> None:
    """An audit hook sees files being opened, however the script or a library goes about it."""
    if feed := os.environ.get(FEED_VARIABLE):
        sys.addaudithook(_Watch(feed).hook())


class _Watch:
    def __init__(self, feed: str) -> None:
        self._cwd, study = os.getcwd() + os.sep, os.path.dirname(os.path.dirname(feed))
        folders = (study, os.path.realpath(study), os.path.dirname(os.__file__), *_OURS)
        self._passed_over = tuple(folder + os.sep for folder in folders)
        self._seen: set[str] = set()

    def hook(self) -> Any:
        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "open" or event == "exec":
                try:
                    self._on_open(*arguments) if event == "open" else self._on_exec(*arguments)
                except (OSError, ValueError, TypeError):
                    return  # The script's own call reports what is wrong with its file.

        return hook

    def _on_exec(self, code: Any) -> None:
        if getattr(code, "co_name", "") == "<module>" and code.co_filename.endswith(".py"):
            path = os.path.abspath(code.co_filename)
            if self._is_the_users(os.path.dirname(path) + os.sep):
                with open(path, "rb") as file:
                    written = os.fstat(file.fileno()).st_mtime
                    note(module=path, digest=digest_of(file.read()), written=written)

    def _on_open(self, file: Any, mode: str | None, flags: int) -> None:
        # Only `os.open` has no mode, and `sample_of` uses it.
        if mode is None or isinstance(file, int) or _DATA.search(path := os.fsdecode(file)):
            return
        path = os.path.abspath(path)
        is_too_many = len(self._seen) > _MOST_FILES and not STATE.search(path)
        if is_too_many or path in self._seen or not self._is_the_users(path):
            return
        if flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND):
            return
        self._seen.add(path)
        if stat.S_ISREG((found := os.stat(path)).st_mode):
            sample = sample_of(path, found.st_size)
            kept = found.st_size - len(sample) + len(sample.rstrip(b" \t\r\n]}"))
            note(
                read=path,
                written=found.st_mtime,
                kept=kept,
                digest=digest_of(sample_of(path, kept)),
                has_fractions=bool(re.search(rb"\d\.\d|[^\t-~]", sample)),
            )

    def _is_the_users(self, path: str) -> bool:
        within = path[len(self._cwd) - 1 :] if path.startswith(self._cwd) else path
        is_foreign = _NOT_THE_USERS.search(within) or _OF_A_TOOL.search(within)
        return not (is_foreign or path.startswith(self._passed_over))


def note(**facts: Any) -> None:
    # One write to a file in append mode, so that lines from several processes stay whole.
    with contextlib.suppress(OSError, KeyError):
        descriptor = os.open(os.environ[FEED_VARIABLE], os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, f"{json.dumps(facts)}\n".encode())
        finally:
            os.close(descriptor)


def adapt_argparse(argparse: Any) -> None:
    """Note the flags that `parse_known_args` leaves over, and whether the script looks at them."""
    real = argparse.ArgumentParser.parse_known_args

    @functools.wraps(real)
    def parse_known_args(self: Any, args: Any = None, namespace: Any = None) -> Any:
        parsed, left = real(self, args, namespace)
        caller = sys._getframe(1).f_globals.get("__name__")
        if caller == "argparse" and left:
            return parsed, left  # It is a subcommand's parser, or `parse_args` will refuse them.
        note(left=list(map(str, left)), process=os.getpid())
        return parsed, _Watched(left) if left else left

    argparse.ArgumentParser.parse_known_args = parse_known_args


class _Watched(list):  # type: ignore[type-arg]
    """Notes when it is looked at."""

    def __radd__(self, other: Any) -> Any:
        return other + list(iter(self))


def _noting(name: str) -> Any:
    def method(self: _Watched, *arguments: Any) -> Any:
        note(left=[], process=os.getpid())
        return getattr(list, name)(self, *arguments)

    return method


for _name in ("__iter__", "__getitem__", "__contains__", "__add__", "copy", "index", "pop"):
    setattr(_Watched, _name, _noting(_name))
