"""Omniglot (Lake, Salakhutdinov and Tenenbaum 2015), in two published splits."""

import re

import fsz
from fsz_plugins.datasets.benchmark import SPLITS, Benchmark, Place, on_github

_ARCHIVES = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python/images_{}.zip"


def bracketed_lists(text: str) -> list[tuple[str, str]]:
    """(coarse, fine) pairs from the MahiNet authors' `coarse: [fine, ...]` entries."""
    entries = re.findall(r"([^\s\],]+)\s*:\s*\[(.*?)\]", text, re.DOTALL)
    return [(coarse, fine) for coarse, fines in entries for fine in re.findall(r"\w+", fines)]


class Omniglot(Benchmark):
    """The split of Vinyals et al. 2016, as Snell et al. list it."""

    title = "Omniglot"
    origin = "omniglot"
    image_size, channels, invert, rotations = 28, 1, True, True
    augmentation = fsz.CHARACTERS
    class_depth, images_per_class = 2, 20
    archives = (
        fsz.Remote(_ARCHIVES.format("background"), "md5:68d2efa1b9178cc56df9314c21c6e718"),
        fsz.Remote(_ARCHIVES.format("evaluation"), "md5:6b91aef0f799c5bb55b94e3f2daec811"),
    )
    split_files = on_github(
        "jakesnell/prototypical-networks/c9bb4d258267c11cb6e23f0a19242d24ca98ad8a/"
        "data/omniglot/splits/vinyals/{}.txt",
        train="984522c194c30fb678ce53304a160a42faf5403ad4f9a67010f32dd3a35738e0",
        val="11f99e54faee3e26f53d3231c1cceac5bf7b8730e9be31cb6dab256551dc0c1a",
        test="845264cc5c156180828ccf17915668b17ee21424d0170df6e7d81676aa5d1204",
    )

    def characters(self, text: str) -> list[tuple[str, str]]:
        return re.findall(r"^(.+)/(.+)/rot000", text, re.MULTILINE)

    def read_classes(self, texts: list[str]) -> dict[str, Place]:
        return {
            f"{alphabet}/{character}": Place(alphabet, split)
            for split, text in zip(SPLITS, texts, strict=True)
            for alphabet, character in self.characters(text)
        }


class McfsOmniglot(Omniglot):
    """The split of Liu et al. 2020, with all 50 alphabets in each part."""

    split_files = on_github(
        "liulu112601/MahiNet/469bea972dc1a9b3583af478e950e7066965e55e/"
        "mcfsOmniglot/mcfsOmniglot-{}.txt",
        train="de9b8ccedd2ce4dd5d21f40b7f21768db2b7991aa7026c135ecaaf996fb8ad60",
        val="2ec286fa6eb48f9dcde9a927f7fb94ffd6e80ad4ecdfadc64a0a4e56b4d8649b",
        test="bc83bc3c57a193d210d85e966843be88bf222d4e42570725ad25cbbcc4c4548a",
    )

    def characters(self, text: str) -> list[tuple[str, str]]:
        return bracketed_lists(text)
