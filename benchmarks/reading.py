"""Reading users' data: python benchmarks/reading.py PART [FOLDER]

depths FOLDER    accuracy on the same photos, stored in 8 to 16 bits and as floats
versions FOLDER  how many saved-again and resized versions are found, and accuracy on random labels
joined FOLDER    the images of a dataset that are taken for versions of each other
growth           the time for ten times the files
"""

import os
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

import fsz

BACKBONE = {"backbone": "timm/resnet18.a1_in1k", "image_size": 64}


def photos_by_class(folder, classes, each):
    found = defaultdict(list)
    for path in fsz.walk(Path(folder)):
        if fsz.is_image(path.name):
            found[path.parent].append(path)
    chosen = [paths[:each] for paths in found.values() if len(paths) >= each]
    return [[Image.open(path).convert("RGB") for path in paths] for paths in chosen[:classes]]


def prepared(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return path


def depths(folder):
    classes = photos_by_class(folder, 20, 20)
    forms = {f"{bits} bits": (2**bits - 1, "u1" if bits == 8 else "u2") for bits in (8, 10, 12, 16)}
    forms |= {"floats to 1": (1, "f4"), "floats to 300": (300, "f4")}
    for name, (white, kind) in forms.items():
        for label, photos in enumerate(classes):
            for number, photo in enumerate(photos):
                values = np.asarray(photo) * (white / 255)
                values = (values if kind == "f4" else values.round()).astype(kind)
                path = prepared(f"{name}/{label}/{number}.tif")
                tifffile.imwrite(path, values, photometric="rgb")
        result = fsz.run("protonet", dataset=name, split="all", shots=1, **BACKBONE)
        print(f"| {name} | {result.accuracy:.2f} |", flush=True)


def scaled(photo, factor, how=Image.Resampling.BICUBIC):
    return photo.resize([round(side * factor) for side in photo.size], how)


CHANGES = {
    "JPEG at 90": lambda photo, to: photo.save(f"{to}.jpg", quality=90),
    "JPEG at 50": lambda photo, to: photo.save(f"{to}.jpg", quality=50),
    "WebP": lambda photo, to: photo.save(f"{to}.webp"),
    "half size": lambda photo, to: scaled(photo, 0.5).save(f"{to}.png"),
    "0.7 size, JPEG": lambda photo, to: scaled(photo, 0.7).save(f"{to}.jpg"),
    "0.8 size, nearest": lambda photo, to: scaled(photo, 0.8, 0).save(f"{to}.png"),
    "squashed to 224 px": lambda photo, to: photo.resize((224, 224)).save(f"{to}.jpg"),
    "10% darker": lambda photo, to: photo.point(lambda v: 0.9 * v).save(f"{to}.jpg"),
}


def further_versions(dataset, **options):
    left_out = fsz.data_info(dataset, **options)["left_out"]
    return [name for reason, names in left_out.items() if "versions" in reason for name in names]


def versions(folder):
    classes = photos_by_class(folder, 30, 10)
    for name, change in CHANGES.items():
        for label, photos in enumerate(classes):
            for number, photo in enumerate(photos):
                photo.save(prepared(f"{name}/{label}/{number}.png"), compress_level=0)
                change(photo, f"{name}/{label}/{number}-again")
        found = sum("again" in pair for pair in further_versions(name))
        print(f"| {name} | {found} of {10 * len(classes)} |", flush=True)

    photos = [photo for photos in classes for photo in photos]
    for number, label in enumerate(np.random.default_rng(0).permutation(len(photos)) % 10):
        photos[number].save(prepared(f"random/{label}/{number}.png"), compress_level=0)
        for name in ("JPEG at 90", "0.7 size, JPEG"):
            CHANGES[name](photos[number], f"random/{label}/{number}-{name}")
    for found in (True, False):
        options = {"dataset": "random", "split": "all", "set": {"dataset.versions": found}}
        print(f"Random labels, versions={found}:", fsz.run("protonet", **options, **BACKBONE))


def joined(folder, *pattern):
    options = {"set": {"dataset.pattern": pattern[0]}} if pattern else {}
    pairs = further_versions(folder, **options)
    print(*pairs, f"{len(pairs)} joined", sep="\n")


def growth():
    random = np.random.default_rng(0)
    for kind, noise in (("varied", 0), ("from one template", 8)):
        template = random.integers(30, 225, (8, 8, 3))
        for count in (50, 5_000, 50_000):  # the first is a warm-up
            for number in range(count):
                pixels = template if noise else random.integers(30, 225, (8, 8, 3))
                pixels = pixels.repeat(6, 0).repeat(6, 1) + random.normal(0, noise, (48, 48, 3))
                image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
                image.save(prepared(f"{kind} {count}/{number // 25}/{number}.jpg"))
            started = time.perf_counter()
            kept = fsz.data_info(f"{kind} {count}")["images"]
            seconds = time.perf_counter() - started
            print(f"| {count:,} files, {kind} | {seconds:.1f} s | {kept:,} kept |")


if __name__ == "__main__":
    part = {each.__name__: each for each in (depths, versions, joined, growth)}[sys.argv[1]]
    arguments = [*map(os.path.abspath, sys.argv[2:3]), *sys.argv[3:]]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["FSZ_CACHE_DIR"] = "cache"
        part(*arguments)
