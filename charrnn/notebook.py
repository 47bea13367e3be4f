"""A progress bar for training in a Jupyter notebook."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from charrnn.training.events import Event, OnEvent, Stepped, Validated


@contextmanager
def show_progress() -> Iterator[OnEvent]:
    """Yields an `on_event` callback, which is a no-op outside a notebook."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    if not hasattr(shell, "kernel"):
        yield lambda event: None
        return

    from tqdm import tqdm

    bar_format = "Training {percentage:3.0f}%|{bar}| {elapsed}<{remaining} {desc}"
    with tqdm(total=1, bar_format=bar_format, file=sys.stdout, delay=1e-9) as bar:

        def update_bar(event: Event) -> None:
            if isinstance(event, Stepped):
                bar.update(event.done - bar.n)
            elif isinstance(event, Validated) and event.valid_loss is not None:
                bar.desc = f"held-out loss {event.valid_loss:.3f}"

        yield update_bar
