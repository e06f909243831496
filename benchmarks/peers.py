"""EasyFSL and learn2learn, set up as their own examples set them up."""

import tempfile
import zipfile
from pathlib import Path

import torch
from PIL import Image
from torch import nn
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


def conv4(channels=1):
    """The usual Conv-4. EasyFSL ships none."""
    blocks = (
        (nn.Conv2d(inputs, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2))
        for inputs in (channels, 64, 64, 64)
    )
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Flatten())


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
