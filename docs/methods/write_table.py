"""Writes the table of methods, README.md in this folder, from the registry."""

from pathlib import Path

from fsz.model.recipe import method_table, names_in
from fsz.plugins.registry import Registry
from fsz.settings.request import RunOptions
from fsz.settings.tables import as_table

FOLDER = Path(__file__).parent
SHARED_PAGES = ("baselines", "pretrained", "maml", "finetune")
HEAD = """# The methods

[`write_table.py`](write_table.py) makes this table from [`registry.toml`](../../registry.toml).
Parts and stages are those of the default budget. A method's page has its equations, its options
and its departures from the paper, and [Results](../results.md) its figures.

| Method | What it does | Backbone | Further parts | Stages, in steps | Paper |
|---|---|---|---|---|---|
"""


def page_of(method):
    """Its own, or else the shared one with a row for it, or else the first that names it."""
    if (FOLDER / f"{method}.md").exists():
        return method
    texts = {page: (FOLDER / f"{page}.md").read_text("utf-8") for page in SHARED_PAGES}
    with_a_row = [page for page in SHARED_PAGES if f"\n| `{method}`" in texts[page]]
    return [*with_a_row, *(p for p in SHARED_PAGES[::-1] if f"`{method}`" in texts[p])][0]


def line(entry, registry):
    table = method_table(registry, entry.name, RunOptions())

    def single(key):
        name = as_table(table.get(key)).get("name", "none")
        return [] if name == "none" else [name]

    parts = [*names_in(table, "transforms"), *single("prototypes"), *single("head")]
    parts += [*names_in(table, "wrappers"), *single("adapter")]
    steps = {stage: as_table(table[stage])["steps"] for stage in names_in(table, "stages")}
    frozen = "/" in single("backbone")[0]
    cells = [
        f"[`{entry.name}`]({page_of(entry.name)}.md)",
        entry.summary,
        " + ".join(f"`{name.rpartition('/')[2]}`" for name in single("backbone")[0].split("+")),
        " → ".join(f"`{part}`" for part in parts),
        "none" if frozen else ", ".join(f"{stage} {count:,}" for stage, count in steps.items()),
        entry.target.get("citation", ""),
    ]
    return f"| {' | '.join(cells)} |\n"


def text():
    registry = Registry()
    built_in = [entry for entry in registry.listing("methods") if entry.plugin == "fsz"]
    return HEAD + "".join(line(entry, registry) for entry in built_in)


if __name__ == "__main__":
    (FOLDER / "README.md").write_text(text(), "utf-8")
