"""Files that are written whole or not at all, and folders keyed by what went into them."""

import glob
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from asr_recipe.errors import UserError


@contextmanager
def written_whole(target: Path) -> Iterator[Path]:
    """Yield a scratch path to make a file or folder at; it replaces `target` only if the block succeeds.

    The scratch path keeps the target's suffixes, for writers that choose a format by them.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    unique = secrets.randbits(64)  # not the process id: containers that share a disk repeat those
    scratch = target.with_name(f".partial-{unique}-{target.name}")
    replaced = target.with_name(f".replaced-{unique}-{target.name}")
    try:
        yield scratch
        for file in scratch.rglob("*") if scratch.is_dir() else [scratch]:
            if file.is_file():
                with file.open("rb") as handle:
                    os.fsync(handle.fileno())
        if scratch.is_dir() and target.is_dir():
            target.rename(replaced)  # a rename cannot replace a folder that has files
        scratch.replace(target)
        remove(replaced)
    finally:
        remove(scratch)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def build_once(folder: Path, build: Callable[[Path], object]) -> bool:
    """Have `build` fill `folder` unless it exists, and say whether it ran. Parallel callers wait for the first."""
    if folder.is_dir():
        return False
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if folder.is_dir():
            return False
        for leftover in folder.parent.glob(f".partial-*-{glob.escape(folder.name)}"):
            remove(leftover)  # of a run that was killed
        with written_whole(folder) as scratch:
            scratch.mkdir()
            build(scratch)
    return True


def key_of(*parts: object) -> str:
    """A short, stable name for JSON-like settings."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:12]


def content_key(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]


def file_state(path: str) -> str:
    """Changes when the file does; empty if it is not there."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path would double the time over a million files)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_mode}"


def write_text(path: Path, text: str) -> None:
    with written_whole(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: not UTF-8 text (at byte {error.start}); save it as UTF-8") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}: not valid JSON ({error})") from error
