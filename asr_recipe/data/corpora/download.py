"""Resumable, checksummed downloads, and unpacking that stays inside its folder."""

import hashlib
import http.client
import logging
import tarfile
import urllib.error
import urllib.request
import zlib
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from asr_recipe.errors import UserError, require
from asr_recipe.files import build_once
from asr_recipe.progress import progress

log = logging.getLogger(__name__)

ATTEMPTS = 3  # in a row that get no further
TIMEOUT_SECONDS = 60
BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class Archive:
    path: str  # below the mirror
    md5: str


def fetch_archive(archive: Archive, mirror: str, work_dir: Path) -> Path:
    """The folder that holds the archive's contents, downloaded if need be. The archive itself is not kept."""
    file = work_dir / "corpora" / Path(archive.path).name
    folder = file.with_name(file.name.partition(".")[0])

    def build(scratch: Path) -> None:
        download(f"{mirror.rstrip('/')}/{archive.path}", file, archive.md5)
        unpack(file, scratch)

    if build_once(folder, build):
        file.unlink()
    return folder


def download(url: str, file: Path, md5: str) -> None:
    """Complete `file` from whatever an earlier attempt left, and check it."""
    log.info("Downloading %s", url)
    file.touch()
    failures, furthest = 0, file.stat().st_size
    while True:
        try:
            _download_rest(url, file)
            break
        except (OSError, ValueError, http.client.HTTPException) as error:
            size = file.stat().st_size
            failures, furthest = (0, size) if size > furthest else (failures + 1, furthest)
            if failures == ATTEMPTS:
                raise UserError(
                    f"{url}: the download failed ({error}). Run again to continue it, set corpus.mirror to another "
                    "server, or name a copy that you have with corpus.root (corpus.noise for noise; null for none)"
                ) from error
    with file.open("rb") as data:
        found = hashlib.file_digest(data, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if found != md5:
        file.unlink()
        raise UserError(f"{url}: the MD5 checksum is {found}, not {md5}. Run again, or set corpus.mirror")


def _download_rest(url: str, file: Path) -> None:
    have = file.stat().st_size
    request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    try:
        response = urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # nothing is left; the checksum decides
        raise
    if response.status != HTTPStatus.PARTIAL_CONTENT:
        have = 0  # the server ignores Range and starts over
    length = response.headers["Content-Length"]
    total = have + int(length) if length else None
    bar = progress(None, file.name, initial=have, total=total, unit="B", unit_scale=True)
    with response, bar, file.open("ab" if have else "wb") as output:
        while block := response.read1(BLOCK_BYTES):
            bar.update(output.write(block))
    if total and file.stat().st_size < total:
        raise ConnectionError("the server closed the connection early")


def unpack(archive: Path, folder: Path) -> None:
    """Extract a tar archive's regular files. Links are left out, so nothing can be written through one."""
    try:
        with tarfile.open(archive) as members:
            for member in progress(members, f"Unpacking {archive.name}", unit=" files"):
                target = (folder / member.name).resolve()
                inside = target.is_relative_to(folder.resolve())
                require(inside, f"{archive}: refused, because {member.name} would land outside its folder")
                if member.isfile():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    members.makefile(member, str(target))
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        raise UserError(f"{archive}: cannot be unpacked ({error})") from error
