"""CIFAR-100 (Krizhevsky 2009) and its two few-shot splits."""

import json
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsz
from fsz_plugins.datasets.benchmark import (
    SPLITS,
    Benchmark,
    Found,
    Place,
    named_by_split,
    on_github,
    one_for_each_split,
)
from fsz_plugins.datasets.pickles import load_pickle, reading

_FILES = ("meta", "train", "test")
_FOLDER = "cifar-100-python"


class CifarFs(Benchmark):
    """The split of Bertinetto et al. 2019, as Torchmeta lists it."""

    title = "CIFAR-100"
    origin = "cifar100"
    image_size, images_per_class = 32, 600
    augmentation = fsz.PHOTOS
    packed_names = (f"{_FOLDER}.tar.gz", *(f"{_FOLDER}/{name}" for name in _FILES), ".pickle")
    forms = f"{_FOLDER}.tar.gz or its folder; CIFAR_FS_{{train,val,test}}.pickle"
    split_pickles = "CIFAR_FS_{}.pickle"
    archives = (
        fsz.Remote(
            f"https://www.cs.toronto.edu/~kriz/{_FOLDER}.tar.gz",
            "md5:eb9058c3a382ffc7106e4002c42a8d85",
        ),
    )
    split_files = on_github(
        "tristandeleu/pytorch-meta/d55d89ebd47f340180267106bde3e4b723f23762/"
        "torchmeta/datasets/assets/cifar100/cifar-fs/{}.json",
        train="e0feef3aef13fc7320d5deef5ae77d91edd28041d9a173939ec48cea68135ef0",
        val="d9d6e267b5dad5c2267ff7dd98ebb18bb016f7929b56839422bb34fb53bcb3ef",
        test="e199c74ef4f014ea3f74da1b6cf74795d32747183426c2a7e6ee4308d3bf47e3",
    )

    def read_classes(self, texts: list[str]) -> dict[str, Place]:
        lists = zip(SPLITS, map(json.loads, texts), strict=False)
        return {fine: Place(coarse, split) for split, pairs in lists for coarse, fine in pairs}

    def unpack(self, packed: list[Path]) -> Iterator[Found] | None:
        named = {path.name: path for path in packed}
        if named.keys() >= set(_FILES):
            return _images(named["meta"].parent, *(load_pickle(named[name]) for name in _FILES))
        for path in (path for path in packed if path.suffix == ".gz"):
            with reading(path), tarfile.open(path) as archive:
                members = (archive.extractfile(f"{_FOLDER}/{name}") for name in _FILES)
                return _images(path, *(load_pickle(path, member) for member in members))
        if paths := one_for_each_split(packed, **named_by_split(self.split_pickles)):
            return self.from_split_pickles(paths, sorted(self.classes))  # CIFAR's own numbering
        return None


def _images(path: Path, meta: Any, train: Any, test: Any) -> Iterator[Found]:
    with reading(path):
        for split, batch in (("train", train), ("test", test)):
            pixels = batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            for row, (label, image) in enumerate(zip(batch["fine_labels"], pixels, strict=True)):
                yield Found(meta["fine_label_names"][label], (split, str(row)), image)


class Cifar100(CifarFs):
    """Krizhevsky's own split of the images. CIFAR-FS's lists give the hierarchy."""

    forms = f"{_FOLDER}.tar.gz or its folder"
    split_pickles = ""  # they have lost this split

    def split_of(self, found: Found) -> str:
        folders = (name.lower() for name in reversed(found.path))
        if split := next((name for name in folders if name in ("train", "test")), None):
            return split
        raise fsz.InputError(f"cifar100 needs '{found.path[-1]}' below a folder train or test.")


class Fc100(CifarFs):
    """The split of Oreshkin et al. 2018, by coarse class, as Torchmeta lists it."""

    forms = f"{_FOLDER}.tar.gz or its folder; FC100_{{train,val,test}}.pickle"
    split_pickles = "FC100_{}.pickle"
    split_files = CifarFs.split_files + on_github(
        "tristandeleu/pytorch-meta/d55d89ebd47f340180267106bde3e4b723f23762/"
        "torchmeta/datasets/assets/cifar100/fc100/{}.json",
        train="a19e219adef452c071eb09d14758a9c45562643b9aafa38826e679ed285e117b",
        val="6d228dac7040959f0c2f0385c53c2cd9a5369ba9eefd1b7cdceecb47041598c4",
        test="d2cf86db6ec0250993b18cb78ebde10758f06eaaaff1611390e4442ee7c6fc41",
    )

    def read_classes(self, texts: list[str]) -> dict[str, Place]:
        lists = zip(SPLITS, map(json.loads, texts[len(SPLITS) :]), strict=True)
        splits = {coarse: split for split, names in lists for coarse in names}
        places = super().read_classes(texts).items()
        return {fine: Place(coarse, splits[coarse]) for fine, (coarse, *_) in places}
