"""Installs learn2learn 0.2.0 into this environment: `python -m fsz_plugins.install_learn2learn`.

Its release holds C files that Python 3.11 cannot compile, so they are generated again from its
Cython sources. That needs a C compiler.
"""

import subprocess
import sys
import tarfile
import tempfile
from importlib.util import find_spec
from pathlib import Path

_RELEASE = "learn2learn-0.2.0"
_REQUIREMENT = (
    "learn2learn==0.2.0 "
    "--hash=sha256:69f1d7cb0d0a6be7a2c6ad8e83e2ebbe70fb05e51d61e45e63078b40c75ea419"
)
_AS_IS = ("--no-deps", "--no-build-isolation")


def _python(*arguments: str, cwd: Path) -> None:
    if subprocess.run([sys.executable, *arguments], cwd=cwd).returncode:
        sys.exit(f"Cannot install learn2learn: `python {' '.join(arguments)}` failed.")


def main() -> None:
    if find_spec("learn2learn"):
        print("learn2learn is already installed.")
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        helpers = ("cython>=3", "setuptools", "wheel", "gym", "requests", "tqdm")
        _python("-m", "pip", "install", "-q", *helpers, cwd=folder)
        (folder / "wanted.txt").write_text(_REQUIREMENT)
        _python("-m", "pip", "download", "-q", *_AS_IS, "-r", "wanted.txt", cwd=folder)
        with tarfile.open(folder / f"{_RELEASE}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
        source = folder / _RELEASE
        for stale in source.glob("learn2learn/data/*.c"):
            stale.unlink()
        _python("setup.py", "-q", "build_ext", "--inplace", cwd=source)
        _python("-m", "pip", "install", "-q", *_AS_IS, ".", cwd=source)
        _python("-c", "import learn2learn", cwd=folder)
    print("Installed learn2learn.")


if __name__ == "__main__":
    main()
