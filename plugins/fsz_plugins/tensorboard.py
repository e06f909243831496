"""Learning curves, settings and the result as TensorBoard's event files."""

import json

import fsz

_SECONDS_BETWEEN_WRITES = 5


class TensorBoard(fsz.Tracker):
    def __init__(self, run: fsz.TrackedRun) -> None:
        super().__init__(run)
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise fsz.InputError("TensorBoard is missing. Run: pip install tensorboard") from None
        for earlier in run.folder.glob("events.out.tfevents.*"):
            earlier.unlink()  # a resumed run sends its curves from the start
        self.writer = SummaryWriter(str(run.folder), flush_secs=_SECONDS_BETWEEN_WRITES)
        # Indented, so that Markdown shows it as it is.
        lines = json.dumps({"label": run.label} | run.config, indent=1).splitlines()
        self.writer.add_text("config", "\n".join(f"    {line}" for line in lines))

    def log(self, stage: str, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(f"{stage}/{name}", value, step)

    def close(self, result: fsz.Result | None) -> None:
        if result:
            self.writer.add_scalar(f"{result.split}/accuracy", result.accuracy)
        self.writer.close()
