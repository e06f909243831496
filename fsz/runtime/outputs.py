"""Files that the user names, such as a report. None replaces a file that fsz did not write."""

import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs
import xxhash

from fsz.errors import InputError
from fsz.runtime.files import digest, file_digest, write_whole


class Output:
    """Checks the name and the place at once, before the work that fills the file."""

    def __init__(self, name: str | Path, endings: Sequence[str], overwrite: bool = False) -> None:
        self.path, self.overwrite = Path(name).expanduser(), overwrite
        if self.path.suffix.lower() not in endings:
            raise InputError(f"The output '{name}' must end in {' or '.join(endings)}.")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot write '{name}': {error.strerror}.") from None
        if self.path.is_dir() or not os.access(self.path.parent, os.W_OK):
            raise InputError(f"Cannot write '{name}'. Choose another place.")
        self._require_replaceable()

    def write(self, content: str | bytes) -> Path:
        content = content.encode() if isinstance(content, str) else content
        self._require_replaceable()
        write_whole(self.path.resolve(), content)
        with suppress(OSError):  # without a receipt, replacing the file takes --overwrite
            self._receipt.parent.mkdir(parents=True, exist_ok=True)
            self._receipt.write_text(xxhash.xxh3_128_hexdigest(content))
        return self.path

    @property
    def _receipt(self) -> Path:
        """Holds a digest of what fsz last wrote to this path, so that an edit shows too."""
        return platformdirs.user_state_path("fsz") / "outputs" / digest(str(self.path.resolve()))

    def _require_replaceable(self) -> None:
        if not self.path.exists():
            return
        if not self.path.stat().st_mode & stat.S_IWUSR:
            raise InputError(f"'{self.path}' is read-only. Choose another name.")
        if not (self.overwrite or self._is_ours()):
            raise InputError(
                f"'{self.path}' exists, and is not a file as fsz wrote it. Choose another name, or "
                "pass --overwrite to replace it."
            )

    def _is_ours(self) -> bool:
        with suppress(OSError):
            return self._receipt.read_text() == file_digest(self.path)
        return False
