"""Tiny ImageNet (Stanford's CS231n), with a hierarchy and a class split of our own."""

import itertools
import re

import fsz
from fsz_plugins.datasets.benchmark import Found, Place
from fsz_plugins.datasets.imagenet import ImageNet, shuffled

# From WordNet 3.0 (Princeton University), by first hypernyms. Going up from the classes, a synset
# becomes a coarse class once four or more below it have none. Those above it are its ancestors.
_TAXONOMY = """
artifact: n04070727 n04133789 n04149813 n04179913 n04399382 n04597913
artifact/clothing: n02669723 n02730930 n03026506 n03763968 n04254777 n04259630 n04532106
artifact/clothing/garment:
    n02837789 n02883205 n02963159 n03404251 n03617480 n03770439 n03980874 n04371430
artifact/instrumentality:
    n02769748 n02917067 n02999410 n03014705 n03179701 n03201208 n04099969 n04146614 n04487081
    n06596364
artifact/instrumentality/device:
    n02666196 n02948072 n02977058 n03085013 n03126707 n03733131 n03804744 n03814639 n03838899
    n03854065 n03992509 n04067472 n04074963 n04251144 n04265275 n04275548 n04456115
artifact/instrumentality/device/instrument:
    n02841315 n02950826 n03544143 n03706229 n03891332 n04008634 n04328186 n04356056 n04376876
artifact/instrumentality/equipment: n02988304 n03255030 n03584254 n03902125
artifact/instrumentality/equipment/ball: n02802426 n04023962 n04118538 n04540053
artifact/instrumentality/implement:
    n02906734 n03250847 n03355925 n03400231 n03649909 n03970156 n03976657 n04398044 n04596742
artifact/instrumentality/vehicle: n03393912 n03447447 n03599486 n03662601
artifact/instrumentality/vehicle/self-propelled vehicle: n03444034 n03796401 n03977966 n04465501
artifact/instrumentality/vehicle/self-propelled vehicle/car:
    n02814533 n03100240 n03670208 n04285008
artifact/instrumentality/vessel: n02795169 n02808440 n02815834 n02909870 n04562935
artifact/instrumentality/vessel/bottle: n02823428 n03937543 n03983396 n04560804
artifact/protective covering: n02843684 n03424325 n03637318 n04417672 n04507155
artifact/structure:
    n02699494 n02791270 n02793495 n02814860 n02892201 n02927161 n03042490 n03089624 n03388043
    n03837869 n04311004 n04366367 n04486054 n04532670
artifact/structure/barrier: n02788148 n03160309 n03930313 n04501370
edible fruit: n07747607 n07749582 n07753592 n07768694
geological formation: n09193705 n09246464 n09256479 n09332890 n09428293
invertebrate: n01910747 n01917289 n01944390 n01945685 n01950731 n02321529
invertebrate/arthropod: n01768244 n01770393 n01774384 n01774750 n01784675 n01983481 n01984695
invertebrate/arthropod/insect:
    n02165456 n02190166 n02206856 n02226429 n02231487 n02233338 n02236044 n02268443 n02279972
    n02281406
nutriment: n07579787 n07614500 n07615774 n07871810 n07873807 n07875152
physical entity: n07583066 n07695742 n07920052 n12267677
vegetable: n07711569 n07715103 n07720875 n07734744
vertebrate: n01443537 n01629819 n01641577 n01644900 n01698640 n01742172 n01882714
vertebrate/aquatic bird: n01855672 n02002724 n02056570 n02058221
vertebrate/placental:
    n02074367 n02129165 n02132136 n02364673 n02395406 n02437312 n02480495 n02481823 n02486410
    n02504458 n02509815
vertebrate/placental/bovid: n02403003 n02410509 n02415577 n02423022
vertebrate/placental/cat: n02123045 n02123394 n02124075 n02125311
vertebrate/placental/dog: n02085620 n02094433 n02099601 n02099712 n02106662 n02113799
"""


class TinyImageNet(ImageNet):
    """The 500 training images of each class. Every coarse class has two or more in training."""

    title = "Tiny ImageNet"
    image_size, images_per_class = 64, 500
    note = "The hierarchy and the class split of tiny-imagenet are fsz's own."
    archives = (
        fsz.Remote(
            "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
            "md5:90528d7ca1a48142e341f4ef8d21d0de",
        ),
    )

    def read_classes(self, texts: list[str]) -> dict[str, Place]:
        places = {}
        others = itertools.cycle(["test", "val"])
        training = itertools.cycle([True, False])
        for path, labels in re.findall(r"(?m)^(\S.*):((?:\s+n\d{8})+)", _TAXONOMY):
            *above, coarse = path.split("/")
            for label in sorted(labels.split(), key=shuffled):
                split = "train" if next(training) else next(others)
                places[label] = Place(coarse, split, tuple(above))
        return places

    def choose(self, found: list[Found]) -> list[Found]:
        """Its images are numbered from 0, which tells them from ImageNet's own."""
        own = {each.path[-1].partition(".")[0]: each for each in found}
        names = (f"{label}_{n}" for label in self.classes for n in range(self.images_per_class))
        return [own[name] for name in names if name in own]
