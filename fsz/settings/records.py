"""A method with a value for every option, as results and checkpoints store it."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer

from fsz.settings.options import as_json, has_json_form
from fsz.settings.tables import OBJECT, Table, dotted

Options = dict[str, Annotated[Any, PlainSerializer(as_json, when_used="json")]]
NOT_PARTS = ("dataset", "train_dataset", "protocol")
"""The keys whose options say how data is read and tested, and not what the method is."""


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class PartSettings(_Record):
    name: str
    options: Options = {}
    target: Any = Field(default=None, exclude=True)
    """Its class, or the object that a Python caller passed. It is not stored."""
    members: tuple["PartSettings", ...] = ()
    """The backbones that it joins. Their options are addressed as `backbone.1.OPTION`."""

    @property
    def identified(self) -> bool:
        """False if it is, or was given, a Python object. Nothing of such a part is cached."""
        values = (value for leaf in self.leaves() for value in leaf.options.values())
        return not self.name.startswith(OBJECT) and all(map(has_json_form, values))

    def table(self) -> Table:
        numbered = {str(place): member.options for place, member in enumerate(self.members, 1)}
        return {"name": self.name, **self.options, **numbered}

    def leaves(self) -> tuple["PartSettings", ...]:
        """Its members, or else itself."""
        return self.members or (self,)


class StageSettings(_Record):
    learner: PartSettings
    head: PartSettings | None = None
    """Trained in place of the method's own."""


class Settings(_Record):
    backbone: PartSettings
    head: PartSettings
    prototypes: PartSettings | None = None
    adapter: PartSettings | None = None
    transforms: tuple[PartSettings, ...] = ()
    wrappers: tuple[PartSettings, ...] = ()
    stages: dict[str, StageSettings] = {}
    dataset: Options = {}
    train_dataset: Options = {}
    protocol: Options = {}
    """Those of its options that are not a run's own."""
    precision: str = "float32"
    """What the backbone embeds in, outside training."""

    def single_parts(self) -> dict[str, PartSettings]:
        parts = {key: getattr(self, key) for key in ("backbone", "prototypes", "head", "adapter")}
        return {key: part for key, part in parts.items() if part}

    def parts(self) -> dict[str, PartSettings]:
        """The model's parts, by the key that addresses their options."""
        listed = {part.name: part for part in (*self.transforms, *self.wrappers)}
        return self.single_parts() | listed

    def of_stage(self, name: str) -> "Settings":
        """What one stage trains. Methods that agree on it share the trained weights."""
        stage = self.stages[name]
        if stage.head is None:
            return self.model_copy(update={"stages": {name: stage}})
        return Settings(
            backbone=self.backbone,
            head=stage.head,
            wrappers=self.wrappers,
            stages={name: stage},
            precision=self.precision,
        )

    def stored(self) -> Self:
        """As it would be read back from a file."""
        return self.model_validate(self.model_dump(mode="json"))

    def table(self) -> Table:
        """As a row of `registry.toml`."""
        table: Table = {"prototypes": "none"}
        table |= {key: part.table() for key, part in self.single_parts().items()}
        for kind, parts in (("transforms", self.transforms), ("wrappers", self.wrappers)):
            table[kind] = [part.name for part in parts]
            table |= {part.name: part.options for part in parts}
        table["stages"] = list(self.stages)
        for name, stage in self.stages.items():
            table[name] = stage.learner.table()
            if stage.head:
                table[name]["head"] = stage.head.table()
        return table | {key: getattr(self, key) for key in NOT_PARTS}

    def config(self) -> Table:
        """Every value, by the key that `--set` takes."""
        return dotted(self.table())
