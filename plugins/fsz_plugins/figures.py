"""The two papers' own pictures."""

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure as Canvas

import fsz

_SHOTS_PICTURED = 8


class MemoryMap(fsz.Figure):
    """Figure 3 of Liu et al. 2020."""

    title = "Memory slots among image features"
    caption = "t-SNE of up to 50 classes. Crosses are slots, and dots are images."
    needs = ("slot_features",)

    def draw(self, canvas: Canvas, exhibits: dict[str, np.ndarray]) -> None:
        from sklearn.manifold import TSNE

        images = len(exhibits["image_features"])
        features = np.vstack([exhibits["image_features"], exhibits["slot_features"]]).astype("f")
        perplexity = min(30, (len(features) - 1) / 3)
        x, y = TSNE(perplexity=perplexity, max_iter=500, random_state=0).fit_transform(features).T
        classes = np.hstack([exhibits["image_classes"], exhibits["slot_classes"]])
        colours = colormaps["turbo"](classes * 0.618 % 1)
        axes = canvas.subplots()
        axes.scatter(
            x[:images], y[:images], s=40, c=colours[:images], alpha=0.25, lw=0, rasterized=True
        )
        axes.scatter(
            x[images:], y[images:], s=10, c=colours[images:], marker="x", lw=0.7, rasterized=True
        )
        axes.set_axis_off()
        canvas.set_figheight(4.2)


class DescriptorWeights(fsz.Figure):
    title = "Local-descriptor weights"
    caption = "A class a row. Red parts of a shot count more than in a plain mean, and blue less."
    needs = ("descriptor_weights", "support")

    def draw(self, canvas: Canvas, exhibits: dict[str, np.ndarray]) -> None:
        images = exhibits["support"][:, :_SHOTS_PICTURED]
        weights = exhibits["descriptor_weights"]
        excess = weights * weights.shape[1] - 1
        grid = canvas.subplots(*images.shape[:2], squeeze=False)
        for (way, shot), axes in np.ndenumerate(grid):
            axes.imshow(images[way, shot], extent=(0, 1, 0, 1))
            axes.imshow(excess[way, shot], "bwr", vmin=-1, vmax=1, alpha=0.45, extent=(0, 1, 0, 1))
            axes.set_axis_off()
        canvas.set_figheight(min(4.2, canvas.get_figwidth() * len(grid) / grid.shape[1]))
