"""The charts that every report has."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D

from fsz.report.wrapping import wrapped
from fsz.results.comparison import Cell, Column, Section
from fsz.results.statistics import ALPHA

_MOST_METHODS, _MOST_DIFFERENCES = 10, 50
_LINE = 30
_MARKERS = "osD^vPX<>*"


class Chart(NamedTuple):
    title: str
    caption: str
    draw: Callable[[Canvas], None]


def fullest(section: Section) -> Column:
    """The column with the most methods, and of those the hardest."""
    return max(
        section.columns, key=lambda c: (len(c.cells), c.example.ways or 0, -(c.example.shots or 0))
    )


class Charts:
    def __init__(self, section: Section) -> None:
        self.section, self.main = section, fullest(section)
        ranked = sorted(self.main.cells, key=lambda row: -self.main.cells[row].accuracy)
        shown = list(dict.fromkeys([section.baseline, *ranked, *section.rows]))[:_MOST_METHODS]
        self.styles: dict[str, dict[str, Any]] = {
            row: {"color": colormaps["tab10"](place), "marker": _MARKERS[place]}
            for place, row in enumerate(row for row in section.rows if row in shown)
        }
        self.marks = {row: cell.runs[0].marks for row, _, cell in section.cells()}

    def __iter__(self) -> Iterator[Chart]:
        cut = len(self.section.rows) > _MOST_METHODS
        some = f" The baseline and the best methods, {_MOST_METHODS} in all." if cut else ""
        for varied, fixed in (("ways", "shots"), ("shots", "ways")):
            if found := self._series(varied, fixed):
                caption = (
                    f"At {getattr(found[0].example, fixed)} {fixed}, with 95% intervals.{some}"
                )
                yield Chart(
                    f"Accuracy against {varied}", caption, partial(self._lines, varied, found)
                )
        caption = f"{self.main.title}. Time is training plus evaluation.{some}"
        yield Chart("Accuracy against time", caption, self._time)
        if any(cell.runs[0].stages for cell in self.main.cells.values()):
            caption = f"The first seed; stages follow each other. Losses differ in kind.{some}"
            yield Chart("Learning curves", caption, self._curves)
        if paired := [each for each in self.section.cells() if each[2].versus_baseline]:
            caption = "95% intervals. A filled mark is significant after Holm's correction."
            if len(paired) > _MOST_DIFFERENCES:
                paired = [each for each in paired if each[1] is self.main] or paired
                paired = sorted(paired, key=lambda each: -each[2].accuracy)[:_MOST_DIFFERENCES]
                caption += " The table has the rest."
            draw = partial(self._forest, paired)
            yield Chart(f"Differences from {self.section.baseline}", caption, draw)

    def _series(self, varied: str, fixed: str) -> list[Column]:
        """The longest run of columns that differ in `varied` and agree in `fixed`."""
        by_shape: dict[tuple[int, int], Column] = {}
        for column in sorted(self.section.columns, key=lambda c: len(c.cells)):
            run = column.example
            if run.shots and run.ways and not (run.imbalance or run.within_coarse):
                by_shape[getattr(run, fixed), getattr(run, varied)] = column
        if not by_shape:
            return []
        value, count = Counter(key[0] for key in by_shape).most_common(1)[0]
        return [by_shape[key] for key in sorted(by_shape) if key[0] == value and count > 1]

    def _name(self, row: str) -> str:
        return wrapped(f"{row} ({self.marks[row]})" if self.marks.get(row) else row, _LINE)

    def _legend(self, canvas: Canvas, rows: list[str]) -> None:
        handles = [Line2D([], [], **self.styles[row]) for row in rows]
        legend = canvas.legend(handles, ["-"] * len(rows), loc="outside lower center", ncols=2)
        # Set afterwards, since matplotlib hides a label that starts with an underscore.
        for text, row in zip(legend.get_texts(), rows, strict=True):
            text.set_text(self._name(row))
        lines = sum(text.get_text().count("\n") + 1 for text in legend.get_texts())
        canvas.set_figheight(canvas.get_figheight() + 0.05 * len(rows) + 0.08 * lines)

    def _main_rows(self) -> list[str]:
        return [row for row in self.styles if row in self.main.cells]

    def _lines(self, varied: str, columns: list[Column], canvas: Canvas) -> None:
        axes = canvas.subplots()
        rows = [row for row in self.styles if any(row in column.cells for column in columns)]
        for row in rows:
            cells = [column.cells[row] for column in columns if row in column.cells]
            points = ((getattr(c.runs[0], varied), c.accuracy, c.interval) for c in cells)
            axes.errorbar(*zip(*points, strict=True), capsize=2, **self.styles[row])
        ticks = [getattr(column.example, varied) for column in columns]
        axes.set(
            xlabel=varied.title(), ylabel="Accuracy (%)", xticks=ticks[:: 1 + len(ticks) // 12]
        )
        self._legend(canvas, rows)

    def _forest(self, cells: list[tuple[str, Column, Cell]], canvas: Canvas) -> None:
        axes = canvas.subplots()
        ticks: list[tuple[float, str, str]] = []
        lines = 0

        def next_tick(label: str, weight: str) -> float:
            """Each gets as much room as its label has lines."""
            nonlocal lines
            height = label.count("\n") + 1
            ticks.append((lines + height / 2, label, weight))
            lines += height
            return ticks[-1][0]

        previous = None
        for row, column, cell in cells:
            if column is not previous:
                next_tick(wrapped(column.title, _LINE), "bold")
                previous = column
            found, place = cell.versus_baseline, next_tick(self._name(row), "normal")
            assert found
            colour = self.styles.get(row, {}).get("color", "grey")
            fill = colour if found.p < ALPHA else "white"
            axes.errorbar(found.mean, place, xerr=found.ci95, fmt="o", color=colour, mfc=fill)
        axes.axvline(0, color="black", linewidth=0.8)
        places, labels, weights = zip(*ticks, strict=True)
        axes.set_yticks(places, labels)
        for label, weight in zip(axes.get_yticklabels(), weights, strict=True):
            label.set_fontweight(weight)
        axes.set(xlabel="Difference (points)", ylim=(lines, 0))
        canvas.set_figheight(0.9 + 0.2 * lines)

    def _time(self, canvas: Canvas) -> None:
        axes = canvas.subplots()
        for row in self._main_rows():
            cell = self.main.cells[row]
            seconds = cell.mean(lambda run: run.seconds.train + run.seconds.eval) or 0
            axes.errorbar(seconds, cell.accuracy, cell.interval, capsize=2, **self.styles[row])
        axes.set(xlabel="Seconds", ylabel="Accuracy (%)", xlim=(0, None))
        self._legend(canvas, self._main_rows())

    def _curves(self, canvas: Canvas) -> None:
        panels: list[Axes] = list(canvas.subplots(2, sharex=True))
        rows = [row for row in self._main_rows() if self.main.cells[row].runs[0].stages]
        for row in rows:
            start = 0
            for stage in self.main.cells[row].runs[0].stages:
                for axes, points, size in zip(
                    panels, (stage.losses, stage.validation), (0, 4), strict=True
                ):
                    steps, values = [start + p[0] for p in points], [p[1] for p in points]
                    axes.plot(steps, values, markersize=size, **self.styles[row])
                start += stage.steps
        panels[0].set(ylabel="Training loss")
        low, high = panels[0].dataLim.intervaly
        if high > 20 * low:  # a narrower range would get no ticks
            panels[0].set_yscale("symlog", linthresh=0.01)
        panels[0].yaxis.set_major_formatter("{x:g}")
        panels[1].set(ylabel="Validation (%)", xlabel="Step")
        canvas.set_figheight(4.2)
        self._legend(canvas, rows)
