"""Lhotse Shar folders. Their tar members are indexed once, and then read by offset like any other stored data."""

import tarfile
from pathlib import Path

from asr_recipe.errors import UserError


def shard_archive(manifest: Path, field: str) -> Path:
    """The tar file that holds `field` ("recording" or "features") for the cuts of one shard."""
    return manifest.with_name(f"{field}.{manifest.name.split('.')[1]}.tar")


def member_spans(archive: Path) -> dict[str, tuple[int, int]]:
    """Each cut's (offset, size) in the archive. Reads only the headers."""
    spans = {}
    try:
        with tarfile.open(archive, "r:") as members:
            for member in members:
                name, _, suffix = member.name.rpartition(".")
                if suffix not in ("json", "nodata", "nometa"):
                    spans[name] = (member.offset_data, member.size)
    except (OSError, tarfile.TarError) as error:
        raise UserError(f"{archive}: not a whole, uncompressed tar file ({error}); copy this shard again") from error
    return spans
