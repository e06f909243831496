"""Files that a dataset needs: found below `--data-dir`, or downloaded and checked."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from fsz import progress
from fsz.errors import InputError
from fsz.runtime.files import cache_dir, locked


class Remote(NamedTuple):
    url: str
    checksum: str
    """`sha256:HEX` or `md5:HEX`."""

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def matches(self, path: Path) -> bool:
        algorithm, _, expected = self.checksum.partition(":")
        with path.open("rb") as file:
            return hashlib.file_digest(file, algorithm).hexdigest() == expected


def fetch(remotes: Sequence[Remote], local: Iterable[Path] = ()) -> list[Path]:
    """Each remote's path: a file of `local` with its name and checksum, or else a download."""
    names = {remote.name for remote in remotes}
    candidates = [path for path in local if path.name in names]
    paths = []
    for remote in remotes:
        copies = (path for path in candidates if path.name == remote.name and remote.matches(path))
        paths.append(next(copies, None) or _download(remote, remotes))
    return paths


def _download(remote: Remote, needed: Sequence[Remote]) -> Path:
    import pooch

    path = cache_dir("downloads") / f"{remote.checksum[-12:]}-{remote.name}"
    pooch.get_logger().setLevel("WARNING")
    with locked(path):
        if not path.exists():
            progress.say(f"Downloading {remote.url}")
        try:
            # It writes to a temporary file, and renames that only once the checksum is right.
            pooch.retrieve(remote.url, remote.checksum, path.name, path.parent)
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
            urls = "".join(f"\n  {each.url}" for each in needed)
            raise InputError(
                f"Cannot download {remote.name} ({cause}). Put these files, unchanged, anywhere "
                f"below a folder, and pass that folder as --data-dir:{urls}"
            ) from error
    return path
