"""How a run stands to its method's paper: the published figure, and whose schedule it follows."""

from dataclasses import replace

from fsz.data.protocol import Division, Tasks
from fsz.model.recipe import method_settings
from fsz.plugins.registry import Registry
from fsz.results.result import Published
from fsz.settings.records import Settings
from fsz.settings.request import RunOptions


def published(
    options: RunOptions, settings: Settings, division: Division, tasks: Tasks, registry: Registry
) -> Published | None:
    """The paper's figure, if this run is the method's row on the paper's data and episodes."""
    other_parts = options.overrides.keys() - settings.stages.keys()
    other_tasks = options.within_coarse or options.imbalance or division.dropped
    other_protocol = options.protocol not in (None, registry.default("protocol"))
    other_data = options.image_size or options.split != "test" or options.crosses_domains
    wrapped = options.method not in registry.names("methods")
    if other_parts or other_tasks or other_protocol or other_data or wrapped:
        return None
    row = registry.find("methods", options.method or "").target
    name = options.dataset if isinstance(options.dataset, str) else division.test.dataset.name
    figures = row.get("published", {}).get(name, {})
    if not (accuracy := figures.get(f"{tasks.ways}w{tasks.shots}s")):
        return None
    papers = method_settings(registry, replace(options, budget="paper", set=None, steps=None))
    differences = _differences(settings, papers, options.budget)
    if "ours_has" in figures:
        differences.append(str(figures["ours_has"]))
    return Published(accuracy=accuracy, source=figures.get("source", ""), differences=differences)


def _differences(ours: Settings, papers: Settings, budget: str) -> list[str]:
    found = []
    if budget != "paper":
        found.append(f"the {budget} budget")
    elif ours.stored().stages != papers.stored().stages:
        found.append("other training options")
    found += [f"a stage '{name}'" for name in ours.stages if name not in papers.stages]
    theirs = papers.parts()
    for key, part in ours.parts().items():
        if key not in theirs:
            found.append(f"'{part.name}' added")
        elif part.name != theirs[key].name:
            found.append(f"the {key} '{part.name}'")
        elif part.options != theirs[key].options:
            found.append(f"other {key} options")
    return found + [f"no {key}" for key in theirs if key not in ours.parts()]
