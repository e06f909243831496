"""The few-shot subsets of ImageNet (Deng et al. 2009), read from the user's own copy."""

import csv
import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import fsz
from fsz_plugins.datasets.benchmark import SPLITS, Benchmark, Found, Place, on_github
from fsz_plugins.datasets.omniglot import bracketed_lists
from fsz_plugins.datasets.pickles import as_text, load_pickle, reading

_ORIGINAL_NAME = re.compile(r"n\d{8}_(\d+)\.")


class _ImageNet(Benchmark):
    origin = "imagenet"
    image_size = 84
    augmentation = fsz.PHOTOS

    def label_of(self, path: tuple[str, ...]) -> str:
        """Training images start with their WordNet id. Validation images, which do not, are out."""
        return path[-1][:9]


def _originals(found: list[Found]) -> dict[str, list[Found]]:
    """By class, the images that have ImageNet's own names, in the order of their numbers."""
    numbered = defaultdict(list)
    for each in found:
        if match := _ORIGINAL_NAME.match(each.path[-1]):
            numbered[each.label].append((int(match[1]), each.path, each))
    return {label: [each for *_, each in sorted(files)] for label, files in numbered.items()}


class MiniImageNet(_ImageNet):
    """The images and the split of Ravi and Larochelle 2017."""

    title = "miniImageNet"
    images_per_class = 600
    packed_names = ("mini-imagenet-cache-*.pkl",)
    split_files = on_github(
        "jakesnell/prototypical-networks/c9bb4d258267c11cb6e23f0a19242d24ca98ad8a/"
        "data/miniImagenet/splits/ravi/{}.csv",
        train="498519cd8e49ce97ed26a4a3638966698ae41ab35e9c68538319fc9b46ba7d2f",
        val="5658a59921ca027ee76af92949869c5d6f41d77592ff3b18db325a9d10c893b9",
        test="2b7cfa78342995761a572a8158e539bc4e0a80f9bbd7d00c1e17a460fbbb93fa",
    )

    def _rows(self) -> Iterator[tuple[str, str, str]]:
        for split, text in zip(SPLITS, self.split_texts, strict=True):
            for row in csv.DictReader(text.splitlines()):
                yield split, row["label"], row["filename"]

    def read_classes(self, texts: list[str]) -> dict[str, Place]:
        return {label: Place(None, split) for split, label, _ in self._rows()}

    def choose(self, found: list[Found]) -> list[Found]:
        """`n0153282900000005.jpg` is the fifth image of n01532829, by their numbers."""
        named, originals = {each.path[-1].lower(): each for each in found}, _originals(found)
        chosen = []
        for _, label, name in self._rows():
            place = int(name[9:17])
            chosen += (
                [named[name]] if name in named else originals.get(label, [])[place - 1 : place]
            )
        return chosen

    def unpack(self, packed: list[Path]) -> Iterator[Found] | None:
        files = {path.name.replace("validation", "val"): path for path in packed}
        return self._unpickled(list(files.values())) if files else None

    def _unpickled(self, paths: list[Path]) -> Iterator[Found]:
        for path in paths:
            with reading(path):
                stored = load_pickle(path)
                for label in sorted(stored["class_dict"].keys() & self.classes.keys()):
                    for row in stored["class_dict"][label]:
                        yield Found(label, (path.name, str(row)), stored["image_data"][row])


class TieredImageNet(_ImageNet):
    """The classes and the split of Ren et al. 2018."""

    title = "tieredImageNet"
    images_in_all = 779_165
    packed_names = tuple(f"{s}_{kind}.pkl" for s in SPLITS for kind in ("images_png", "labels"))
    split_files = on_github(
        "renmengye/few-shot-ssl-public/4ce8726c036ae2811050e9571e8d2b4b46b2acac/"
        "fewshot/data/tiered_imagenet_split/{}.csv",
        train="6b87c8440f610d406bce85ac70db018485cc1b036a9106d512e75e4988eb3e15",
        val="e63540c17e82c2de98df9244b03cdb7e214ea513ae543d6dbc29998f9597cfc5",
        test="a478b4481aae4003b6b3c7a09f9ddc56b36f54652e01b83d07a8e6ee1b789d56",
    )

    def read_classes(self, texts: list[str]) -> dict[str, Place]:
        lists = zip(SPLITS, texts, strict=True)
        return {fine: Place(coarse, s) for s, text in lists for coarse, fine in _pairs(text)}

    def choose(self, found: list[Found]) -> list[Found]:
        originals = [each for files in _originals(found).values() for each in files]
        return originals or found

    def unpack(self, packed: list[Path]) -> Iterator[Found] | None:
        named = {path.name: path for path in packed}
        return self._unpickled(named) if named.keys() >= set(self.packed_names) else None

    def _unpickled(self, named: dict[str, Path]) -> Iterator[Found]:
        for split in SPLITS:
            path = named[f"{split}_images_png.pkl"]
            with reading(named[f"{split}_labels.pkl"]):
                labels = load_pickle(named[f"{split}_labels.pkl"])
                ids = self._wordnet_ids(split)
                classes = [ids[as_text(name)] for name in labels["label_specific_str"]]
                pairs = zip(labels["label_specific"], load_pickle(path), strict=True)
                for row, (label, png) in enumerate(pairs):
                    yield Found(classes[label], (path.name, str(row)), bytes(png))

    def _wordnet_ids(self, split: str) -> dict[str, str]:
        """The pickles name classes in words, and the split files by id."""
        from timm.data import ImageNetInfo

        info, ids = ImageNetInfo(), {}
        for label in (label for label, place in self.classes.items() if place.split == split):
            ids[label] = ids[info.label_name_to_description(label)] = label
        return ids


def _pairs(text: str) -> list[tuple[str, str]]:
    return [(row[1], row[0]) for row in csv.reader(text.splitlines()) if row]


class McfsImageNet(_ImageNet):
    """The hierarchy of Liu et al. 2020. The split and the images, unpublished, are ours."""

    title = "mcfsImageNet, which is drawn from the full ImageNet and not ImageNet-1k"
    image_size = 112
    note = "The class split and the images of mcfs-imagenet are fsz's own draw, not the authors'."
    split_files = on_github(
        "liulu112601/MahiNet/469bea972dc1a9b3583af478e950e7066965e55e/mcfsImageNet/{}.txt",
        mcfsImageNet="fbcfdd65ff089761b409e669375920f7ebcccd526523628fa0360ceca8d5005a",
    )
    _TEST, _VAL, _IMAGES = 152, 120, 185

    def read_classes(self, texts: list[str]) -> dict[str, Place]:
        pairs = sorted(bracketed_lists(texts[0]), key=lambda pair: _shuffled(pair[1]))
        places, trained = {}, set()
        splits = iter(["test"] * self._TEST + ["val"] * self._VAL)
        for coarse, fine in pairs:
            places[fine] = Place(coarse, next(splits, "train") if coarse in trained else "train")
            trained.add(coarse)
        return places

    def choose(self, found: list[Found]) -> list[Found]:
        taken: Counter[str] = Counter()
        chosen = []
        originals = (each for files in _originals(found).values() for each in files)
        for each in sorted(originals, key=lambda each: _shuffled(each.path[-1].partition(".")[0])):
            taken[each.label] += 1
            chosen += [each] if taken[each.label] <= self._IMAGES else []
        return chosen


def _shuffled(name: str) -> bytes:
    return hashlib.sha256(name.encode()).digest()
