"""EasyFSL and learn2learn, set up as their own examples set them up."""

import copy
import sys
import tempfile
import zipfile
from itertools import chain, islice, repeat
from pathlib import Path

import torch
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, Sampler
from torchvision import transforms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def easyfsl_loader(dataset, ways, shots, queries, episodes, workers=0):
    # Its TaskSampler passes an argument that torch's Sampler no longer takes.
    Sampler.__init__ = lambda self, data_source=None: None
    from easyfsl.samplers import TaskSampler

    sampler = TaskSampler(dataset, ways, shots, queries, episodes)
    collate = sampler.episodic_collate_fn
    return DataLoader(dataset, batch_sampler=sampler, collate_fn=collate, num_workers=workers)


def conv4(channels=1, pooled=4, unpadded=0):
    """The usual Conv-4, which gives maps. EasyFSL ships none."""
    layers = []
    for block, inputs in enumerate((channels, 64, 64, 64)):
        layers += [nn.Conv2d(inputs, 64, 3, padding=int(block >= unpadded)), nn.BatchNorm2d(64)]
        layers += [nn.ReLU(), *[nn.MaxPool2d(2)] * (block < pooled)]
    return nn.Sequential(*layers)


def flat_conv4():
    return nn.Sequential(conv4(), nn.Flatten())


def easyfsl_method(name, backbone, dim):
    from easyfsl import methods
    from easyfsl.modules import MultiHeadAttention

    needs = {}
    if name == "FEAT":
        needs = {"attention_module": MultiHeadAttention(1, dim, dim, dim)}
    elif name in ("MatchingNetworks", "RelationNetworks"):
        needs = {"feature_dimension": dim}
    return getattr(methods, name)(backbone, **needs).to(DEVICE)


def episodes_of(dataset, ways, shots, queries):
    """Support images, their labels, query images and their labels, without end."""
    for episode in easyfsl_loader(dataset, ways, shots, queries, sys.maxsize):
        yield [tensor.to(DEVICE) for tensor in episode[:4]]


def stepper(model, losses):
    """A function that takes one step of Adam on the losses that `losses()` yields."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)

    def step():
        optimizer.zero_grad()
        for loss in losses():
            loss.backward()
        optimizer.step()

    return step


class Episodic:
    """One of EasyFSL's methods."""

    def __init__(self, model):
        self.model = model

    def logits(self, support, labels, query):
        self.model.process_support_set(support, labels)
        return self.model(query)

    def trainer(self, episodes, count=1):
        def losses():
            self.model.train()
            for *inputs, labels in islice(episodes, count):
                yield cross_entropy(self.logits(*inputs), labels) / count

        return stepper(self.model, losses)

    @torch.no_grad()
    def predict(self, *inputs):
        self.model.eval()
        return self.logits(*inputs).argmax(1)


class Meta(Episodic):
    """learn2learn's `maml`, `fomaml`, `meta-sgd` or `anil`."""

    def __init__(self, name, dim, ways, steps, lr):
        from learn2learn.algorithms import MAML, MetaSGD

        head = nn.Linear(dim, ways)
        self.fixed = flat_conv4() if name == "anil" else nn.Identity()
        adapted = head if name == "anil" else nn.Sequential(flat_conv4(), head)
        self.meta = (MetaSGD if name == "meta-sgd" else MAML)(adapted, lr, name == "fomaml")
        self.model, self.steps = nn.ModuleList([self.fixed, self.meta]).to(DEVICE), steps

    def logits(self, support, labels, query, testing=False):
        learner = self.meta.clone()
        with torch.set_grad_enabled(not testing):
            support = self.fixed(support)
        for _ in range(self.steps):
            learner.adapt(cross_entropy(learner(support), labels), first_order=testing or None)
        with torch.set_grad_enabled(not testing):
            return learner(self.fixed(query))

    def predict(self, *inputs):
        return self.logits(*inputs, testing=True).argmax(1)


class Reptile(Meta):
    """learn2learn has it as an example: a copy of the network takes plain steps."""

    def adapted(self, support, labels):
        learner = copy.deepcopy(self.meta.module)
        optimizer = torch.optim.SGD(learner.parameters(), self.meta.lr)
        for _ in range(self.steps):
            optimizer.zero_grad()
            cross_entropy(learner(support), labels).backward()
            optimizer.step()
        return learner

    def trainer(self, episodes, count=1):
        def no_losses():
            for support, labels, *_ in islice(episodes, count):
                moved = self.adapted(support, labels).parameters()
                for weight, target in zip(self.model.parameters(), moved, strict=True):
                    change = (weight - target).detach() / count
                    weight.grad = change if weight.grad is None else weight.grad + change
            return ()

        return stepper(self.model, no_losses)

    def predict(self, support, labels, query):
        learner = self.adapted(support, labels)
        with torch.no_grad():
            return learner(query).argmax(1)


def classical_trainer(dataset, dim, batch):
    """The plain loop with which EasyFSL's notebook pretrains a backbone."""
    model = nn.Sequential(flat_conv4(), nn.Linear(dim, max(dataset.labels) + 1)).to(DEVICE)
    batches = chain.from_iterable(repeat(DataLoader(dataset, batch, True, drop_last=True)))

    def losses():
        images, labels = next(batches)
        yield cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE))

    return stepper(model, losses)


class Characters(Dataset):
    """The images of an Omniglot subset, read from files when asked for, as EasyFSL's sets do."""

    def __init__(self, subset, data_dir):
        self.folder = tempfile.TemporaryDirectory()
        for archive in Path(data_dir).rglob("images_*.zip"):
            zipfile.ZipFile(archive).extractall(self.folder.name)
        paths = {"/".join(p.parts[-3:]): p for p in Path(self.folder.name).rglob("*.png")}
        store = subset.dataset.store
        self.items = [
            (paths[store.index.name[row % len(store)]], row // len(store)) for row in subset.rows
        ]
        self.labels = subset.labels.tolist()
        self.transform = transforms.Compose([transforms.Resize(28), transforms.ToTensor()])

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        path, turns = self.items[index]
        image = self.transform(Image.open(path).convert("L"))
        return image.rot90(int(turns), (1, 2)), self.labels[index]

    def get_labels(self):
        return self.labels


class InMemory(Dataset):
    """A subset's images as tensors, decoded beforehand: a peer at its best."""

    def __init__(self, subset):
        pixels = torch.from_numpy(subset.dataset.store.read(subset.rows))
        self.images = pixels.permute(0, 3, 1, 2).contiguous() / 255
        self.labels = subset.labels.tolist()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index], self.labels[index]

    def get_labels(self):
        return self.labels
