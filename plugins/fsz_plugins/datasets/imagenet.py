"""The few-shot subsets of ImageNet (Deng et al. 2009), read from the user's own copy."""

import csv
import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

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
from fsz_plugins.datasets.omniglot import bracketed_lists
from fsz_plugins.datasets.pickles import as_text, load_pickle, reading

_LARGEST_ILSVRC_CLASS = 1300
_ORIGINAL_NAME = re.compile(r"n\d{8}_(\d+)\.")


class ImageNet(Benchmark):
    origin = "imagenet"
    image_size = 84
    augmentation = fsz.PHOTOS

    def label_of(self, path: tuple[str, ...]) -> str:
        """Training images start with their WordNet id. Validation images, which do not, are out."""
        return path[-1][:9]

    def class_named(self, name: str) -> str:
        """Some files name classes in words. Two of ImageNet's are "crane", and two "maillot"."""
        if name in self.classes:
            return name
        found = [label for label in self._ids_by_words.get(name, ()) if label in self.classes]
        return found[0] if len(found) == 1 else name

    @cached_property
    def _ids_by_words(self) -> dict[str, list[str]]:
        from timm.data import ImageNetInfo

        info, ids = ImageNetInfo(), defaultdict(list)
        for label in info.label_names():
            ids[info.label_name_to_description(label, detailed=False)].append(label)
        return ids


def _originals(found: list[Found]) -> dict[str, list[Found]]:
    """By class, the images that have ImageNet's own names, in the order of their numbers."""
    numbered = defaultdict(list)
    for each in found:
        if match := _ORIGINAL_NAME.match(each.path[-1]):
            numbered[each.label].append((int(match[1]), each.path, each))
    return {label: [each for *_, each in sorted(files)] for label, files in numbered.items()}


class MiniImageNet(ImageNet):
    """The images and the split of Ravi and Larochelle 2017."""

    title = "miniImageNet"
    images_per_class = 600
    packed_names = ("mini-imagenet-cache-*.pkl", "miniImageNet_category_split_*.pickle")
    forms = (
        "ILSVRC2012's training folders; Ravi's images, named as n0193011200000001.jpg; "
        "mini-imagenet-cache-{train,val,test}.pkl; "
        "miniImageNet_category_split_{train_phase_train,val,test}.pickle"
    )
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
        names = defaultdict(list)
        for _, label, name in self._rows():
            names[label].append(name)
        chosen = []
        for label, wanted in names.items():
            if label in originals and not all(name in named for name in wanted):
                chosen += self._by_place(label, [int(n[9:17]) for n in wanted], originals[label])
            else:
                chosen += [named[name] for name in wanted if name in named]
        return chosen

    def _by_place(self, label: str, places: list[int], images: list[Found]) -> list[Found]:
        """Places count within ILSVRC2012's class, so any other number of images shifts them."""
        if len(images) == len(places):
            self.understood.notes[:] = [
                "This copy's images were already chosen. Under ImageNet's own names, nothing shows "
                "whether they are Ravi's choice."
            ]
            return images
        # The choice is random, so it reaches nearly to the class's last image.
        most = min(_LARGEST_ILSVRC_CLASS, math.floor(max(places) * 1.03))
        if not max(places) <= len(images) <= most:
            raise self.incomplete(
                f"{label} has {len(images):,} images, and is neither ILSVRC2012's class of about "
                f"{max(places):,} nor the chosen {len(places)}. Ravi's list counts places within "
                "ILSVRC2012, and would pick other images from any other release of ImageNet"
            )
        return [images[place - 1] for place in places]

    def unpack(self, packed: list[Path]) -> Iterator[Found] | None:
        files = {path.name.replace("validation", "val"): path for path in packed}
        if caches := [path for path in files.values() if path.suffix == ".pkl"]:
            return self._unpickled(caches)
        names = named_by_split("miniImageNet_category_split_{}.pickle")
        names["train"] = names["train"].replace("train", "train_phase_train")
        paths = one_for_each_split(packed, **names)
        return self.from_split_pickles(paths, []) if paths else None

    def _unpickled(self, paths: list[Path]) -> Iterator[Found]:
        for path in paths:
            with reading(path):
                stored = load_pickle(path)
                for label in sorted(stored["class_dict"].keys() & self.classes.keys()):
                    for row in stored["class_dict"][label]:
                        yield Found(label, (path.name, str(row)), stored["image_data"][row])


class TieredImageNet(ImageNet):
    """The classes and the split of Ren et al. 2018."""

    title = "tieredImageNet"
    images_in_all = 779_165
    packed_names = tuple(f"{s}_{kind}.pkl" for s in SPLITS for kind in ("images_png", "labels"))
    packed_names += ("_images.npz",)
    forms = (
        "ILSVRC2012's training folders; {train,val,test}_labels.pkl, each with its _images_png.pkl "
        "or _images.npz"
    )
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
        labels = one_for_each_split(packed, **named_by_split("{}_labels.pkl"))
        images = one_for_each_split(packed, **named_by_split("{}_images_png.pkl"))
        images = images or one_for_each_split(packed, **named_by_split("{}_images.npz"))
        return self._unpickled(labels, images) if labels and images else None

    def _unpickled(self, labels: dict[str, Path], images: dict[str, Path]) -> Iterator[Found]:
        numbers: dict[str, list[int]] = {}
        names: dict[int, str] = {}
        for split, path in labels.items():
            with reading(path):
                stored = load_pickle(path)
                first = max(map(max, numbers.values()), default=-1) + 1  # each split counts from 0
                own = stored["label_specific" if "label_specific" in stored else "labels"]
                numbers[split] = [first + int(number) for number in own]
                for number, words in enumerate(stored.get("label_specific_str", ())):
                    names[first + number] = self._id_within(split, as_text(words))
        classes = self.numbered(numbers, names)
        for split, path in images.items():
            with reading(path):
                if path.suffix == ".npz":  # as OpenCV held them: blue first
                    pictures = np.load(path)["images"][..., ::-1]
                else:
                    pictures = map(bytes, load_pickle(path))
                for row, (number, image) in enumerate(zip(numbers[split], pictures, strict=True)):
                    yield Found(classes[split, number], (path.name, str(row)), image)

    def _id_within(self, split: str, words: str) -> str:
        """The split tells classes of one name apart."""
        alike = (label for label in self._ids_by_words.get(words, ()) if label in self.classes)
        return next((label for label in alike if self.classes[label].split == split), words)


def _pairs(text: str) -> list[tuple[str, str]]:
    return [(row[1], row[0]) for row in csv.reader(text.splitlines()) if row]


class McfsImageNet(ImageNet):
    """The hierarchy of Liu et al. 2020. The split and the images, unpublished, are ours."""

    title = "mcfsImageNet, which is drawn from the full ImageNet and not ImageNet-1k"
    image_size = 112
    note = "The class split and the images of mcfs-imagenet are fsz's own draw, not the authors'."
    split_files = on_github(
        "liulu112601/MahiNet/469bea972dc1a9b3583af478e950e7066965e55e/mcfsImageNet/{}.txt",
        mcfsImageNet="fbcfdd65ff089761b409e669375920f7ebcccd526523628fa0360ceca8d5005a",
    )
    forms = "the full ImageNet's images, under their own names"
    _TEST, _VAL, _IMAGES = 152, 120, 185
    # The paper has 139,346 images. A few synsets are small, but a whole copy comes near that.
    _LEAST_IMAGES, _LEAST_SHARE = 25, 0.9

    def read_classes(self, texts: list[str]) -> dict[str, Place]:
        pairs = sorted(bracketed_lists(texts[0]), key=lambda pair: shuffled(pair[1]))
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
        for each in sorted(originals, key=lambda each: shuffled(each.path[-1].partition(".")[0])):
            taken[each.label] += 1
            if taken[each.label] <= self._IMAGES:
                chosen.append(each)
        needed = self._IMAGES * len(self.classes)
        if small := [f"{c} has {taken[c]}" for c in self.classes if taken[c] < self._LEAST_IMAGES]:
            examples = fsz.listed(small, 4)
            raise self.incomplete(f"each class needs {self._LEAST_IMAGES} images, and {examples}")
        if len(chosen) < self._LEAST_SHARE * needed:
            raise self.incomplete(f"it gives {len(chosen):,} images, of about {needed:,}")
        if short := needed - len(chosen):
            self.understood.notes.append(
                f"Small classes leave it {short:,} images short of {needed:,}."
            )
        return chosen


def shuffled(name: str) -> bytes:
    return hashlib.sha256(name.encode()).digest()
