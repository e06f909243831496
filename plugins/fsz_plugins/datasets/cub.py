"""Caltech-UCSD Birds-200-2011 (Wah et al. 2011), with the split that Torchmeta lists."""

import json
import tarfile
from collections.abc import Iterator
from pathlib import Path

import fsz
from fsz_plugins.datasets.benchmark import SPLITS, Benchmark, Found, Place, on_github
from fsz_plugins.datasets.pickles import reading

_LARGEST_PHOTO = 64 << 20


class Cub(Benchmark):
    title = "CUB-200-2011"
    origin = "cub"
    image_size, images_in_all = 84, 11_788
    augmentation = fsz.PHOTOS
    packed_names = ("CUB_200_2011.tgz",)
    forms = "CUB_200_2011.tgz"
    archives = (
        fsz.Remote(
            "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
            "sha256:0c685df5597a8b24909f6a7c9db6d11e008733779a671760afef78feb49bf081",
        ),
    )
    split_files = on_github(
        "tristandeleu/pytorch-meta/d55d89ebd47f340180267106bde3e4b723f23762/"
        "torchmeta/datasets/assets/cub/{}.json",
        train="ec90b228abb6100266ec7efd5513ec62d42c2507ccb366f25c42debfd2b5da2e",
        val="fff92a7293e7e529185a3d2be7d6ec3956fafe916996668384d7bc5d798b8903",
        test="41c79218a7bd4c2f805623e52e4fa9653e28e063638e8121efcd81183cf7ecc5",
    )

    def read_classes(self, texts: list[str]) -> dict[str, Place]:
        lists = zip(SPLITS, map(json.loads, texts), strict=True)
        return {name: Place(None, split) for split, names in lists for name in names}

    def label_of(self, path: tuple[str, ...]) -> str:
        # Its segmentation masks lie in folders of the same names.
        photo = path[-1].lower().endswith(".jpg") and not path[-1].startswith(".")
        return super().label_of(path) if photo else ""

    def unpack(self, packed: list[Path]) -> Iterator[Found] | None:
        return self._streamed(packed[0]) if packed else None

    def _streamed(self, path: Path) -> Iterator[Found]:
        with reading(path), tarfile.open(path, "r|*") as archive:
            for member in archive:
                parts = tuple(member.name.split("/"))
                ours = self.label_of(parts) in self.classes and member.isfile()
                if ours and (file := archive.extractfile(member)):
                    yield Found(self.label_of(parts), parts, file.read(_LARGEST_PHOTO))
