"""`--tensorboard`: writes the metrics and the previews as TensorBoard event files."""

import textwrap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from charrnn.errors import CharrnnError, format_option_name
from charrnn.io.ownership import EVENTS_DIRECTORY
from charrnn.training.events import Event, OnEvent, Sampled, Validated
from charrnn.training.run import Run

_TAG_TO_FIELD = {
    "loss/train": "train_loss",
    "loss/valid": "valid_loss",
    "accuracy/train": "train_accuracy",
    "accuracy/valid": "valid_accuracy",
    "lr": "lr",
}


def import_writer() -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError as error:
        raise CharrnnError(
            f"{format_option_name('tensorboard')} needs the tensorboard extra. Install it with:"
            " pip install tensorboardX"
        ) from error
    return SummaryWriter


@contextmanager
def record_events(run: Run, on_event: OnEvent) -> Iterator[OnEvent]:
    """Yields a callback that records each event and then calls `on_event`."""

    def record_event(event: Event) -> None:
        if isinstance(event, Validated):
            for tag, field in _TAG_TO_FIELD.items():
                if (value := getattr(event, field)) is not None:
                    writer.add_scalar(tag, value, event.step)
        elif isinstance(event, Sampled):  # indented, since TensorBoard renders text as Markdown
            writer.add_text("sample", textwrap.indent(event.text, "    "), event.step)
        on_event(event)

    with import_writer()(
        str(run.directory.path.absolute() / EVENTS_DIRECTORY),
        purge_step=run.step + 1,  # hides what an earlier run logged for later steps
        flush_secs=10,
        filename_suffix=f".{time.time_ns()}",
    ) as writer:
        yield record_event
