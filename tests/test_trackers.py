from pathlib import Path
from typing import ClassVar

import pytest

import fsz
from fsz.train.trainer import Trainer


class Notebook(fsz.Tracker):
    events: ClassVar[list] = []

    def log(self, stage, step, values):
        self.events.append((stage, step, values))

    def close(self, result):
        self.events.append(result and result.accuracy)


@pytest.fixture
def events(monkeypatch):
    monkeypatch.setattr(Notebook, "events", [])
    return Notebook.events


def curves(result):
    points = []
    for stage in result.stages:
        scored = {step: {"validation": accuracy} for step, accuracy in stage.validation}
        points += [(stage.name, n, {"loss": loss} | scored.get(n, {})) for n, loss in stage.losses]
    return points


def test_a_tracker_gets_each_point_as_it_comes_and_changes_nothing(run, events, monkeypatch):
    seen, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self: seen.append(len(events)) or step(self))
    result = run("meta-baseline", {"train.validations": 1}, track=[Notebook])
    assert events == [*curves(result), result.accuracy] and "validation" in events[-2][2]
    assert seen == list(range(6))
    assert run("meta-baseline", {"train.validations": 1}).directory == result.directory


def test_an_interrupted_a_reused_and_a_finished_run_give_whole_curves(run, events, monkeypatch):
    step = Trainer.step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "step", lambda self: 1 / (2 - self.done) and step(self))
        run(track=[Notebook], out="first")
    assert events[-1] is None
    run(out="finished")
    for out in ("first", "reused", "finished"):
        events.clear()
        result = run(track=[Notebook], out=out)
        assert events == [*curves(result), result.accuracy]
    events.clear()
    run(track=[Notebook], out="finished")
    assert events == []


def test_a_tracker_that_fails_loses_no_run(run):
    class Offline(fsz.Tracker):
        def log(self, stage, step, values):
            raise ConnectionError

    with pytest.warns(UserWarning, match="'Offline' stopped"):
        assert run(track=[Offline]).stages[0].steps == 3


def test_tensorboard_reads_the_curves(run):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    result = run(track=["tensorboard"], out="here")
    stored = reading.EventAccumulator(str(Path("here/logs/tensorboard"))).Reload()
    (stage,) = result.stages
    for tag, points in (("train/loss", stage.losses), ("train/validation", stage.validation)):
        found = [(point.step, point.value) for point in stored.Scalars(tag)]
        assert found == [pytest.approx(point) for point in points]
    assert stored.Scalars("test/accuracy")[0].value == pytest.approx(result.accuracy)
