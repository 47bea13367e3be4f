"""The library leaves the process unchanged, and its errors name the Python argument."""

import ctypes
import inspect
import logging
import pkgutil
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
import torch
from harness import has_same_weights, run_json
from samples import LABELLED, PROSE

import charrnn
from charrnn.cli import COMMANDS


def test_api_leaves_process_state_unchanged(book, monkeypatch):
    def take_snapshot():
        return (
            [library["num_threads"] for library in threadpoolctl.threadpool_info()],
            torch.get_num_threads(),
            [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
            [logging.getLogger(name).level for name in ("charrnn", "")],
            torch.get_rng_state().tolist(),
        )

    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    load = ctypes.CDLL.__getattr__
    monkeypatch.setattr(
        ctypes.CDLL,
        "__getattr__",
        lambda library, name: 1 / 0 if name == "mallopt" else load(library, name),
    )
    before = take_snapshot()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: charrnn.samples("demo", count=200, length=60), range(6)))
    charrnn.export(charrnn.load(charrnn.train(book, steps=2, hidden=4).model), Path("model.onnx"))
    assert take_snapshot() == before


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_training_ignores_ambient_torch_mode(mode, book):
    plain = charrnn.train(book, steps=3, hidden=8).model
    dynamic = charrnn.evaluate(plain, text=PROSE[:300], dynamic=True)
    with mode():
        assert has_same_weights(plain, charrnn.train(book, steps=3, hidden=8).model)
        assert charrnn.evaluate(plain, text=PROSE[:300], dynamic=True) == dynamic


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: charrnn.train(PROSE), "corpus"),
        (lambda: charrnn.train(42), "corpus"),
        (lambda: charrnn.train("book.txt", out=3), "out"),
        (lambda: charrnn.train("book.txt", out="book.txt/run"), "book.txt"),
        (lambda: charrnn.train("book.txt", force=True), "`out`"),
        (lambda: charrnn.train("book.txt", on_event="print"), "on_event"),
        (lambda: charrnn.train("book.txt", batch_size="many"), "batch_size"),
        (lambda: charrnn.train("book.txt", steps=1, epochs=1), "`epochs`"),
        (lambda: charrnn.load(7), "source"),
        (lambda: charrnn.sample("demo", 42), "seed"),
        (lambda: charrnn.sample("demo", temprature=1), "'temperature'"),
        (lambda: charrnn.sample("demo", length="9"), "`length`: expected int.*, got str '9'"),
        (lambda: charrnn.sample("demo", top_k=0), "`top_k`"),
        (lambda: charrnn.sample("demo", stop=[1]), "stop"),
        (lambda: charrnn.sample("demo", top_p=2), "`top_p`: expected float <= 1.0, got 2"),
        (lambda: charrnn.sample("demo", precision="half"), "auto or float32 or int8"),
        (lambda: charrnn.sample("demo", count=3), "`samples`"),
        (lambda: charrnn.stream("demo", count=3), "`samples`"),
        (lambda: charrnn.score("demo", ["a"], column="name"), "`column`"),
        (lambda: charrnn.evaluate("demo", rng_seed=-1), "`rng_seed`"),
        (lambda: charrnn.sample(), "model"),
        (lambda: charrnn.samples("demo", [None]), "seeds"),
        (lambda: charrnn.evaluate("demo", PROSE), "file"),
        (lambda: charrnn.evaluate("demo", text=b"bytes"), "text"),
        (lambda: charrnn.evaluate("demo", txet="a"), "txet"),
        (lambda: list(charrnn.score("demo", [b"x"])), "lines"),
        (lambda: charrnn.fill("demo", None), "text"),
    ],
)
def test_invalid_call_error_names_argument(call, expected, book):
    with pytest.raises(charrnn.CharrnnError, match=expected) as caught:
        call()
    assert "--" not in str(caught.value) and len(str(caught.value)) < 200


@pytest.mark.parametrize("user_text", ["a --dry-run", "--top-k", "x `y` --force"])
def test_error_quotes_user_text_verbatim(user_text, trained):
    for call in (
        lambda: charrnn.sample(trained(**LABELLED), label=user_text),
        lambda: charrnn.sample("demo", precision=user_text),
        lambda: charrnn.evaluate("demo", user_text),
        lambda: charrnn.train(time=user_text),
    ):
        with pytest.raises(charrnn.CharrnnError, match=re.escape(user_text)):
            call()


def test_signature_defaults_match_behaviour():
    parameters = inspect.signature(charrnn.sample).parameters
    assert parameters["temperature"].default is None and "count" not in parameters
    defaults = {name: x.default for name, x in parameters.items() if name != "model"}
    output = charrnn.sample("demo", **defaults | {"rng_seed": 1})
    assert output == charrnn.sample("demo", rng_seed=1)


def test_numpy_numbers_are_accepted():
    assert len(charrnn.sample("demo", length=np.int64(7), temperature=np.float32(0.5))) == 7


def test_api_is_listed_and_imports_without_torch():
    code = (
        "import charrnn, inspect, sys; names = dir(charrnn); [getattr(charrnn, x) for x in names];"
        "print('torch' in sys.modules, *names, *inspect.signature(charrnn.sample).parameters)"
    )
    has_torch, *names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert has_torch == "False" and {*COMMANDS, "bleu", "top_p"} <= set(names)
    assert not set(charrnn.__all__) & {x.name for x in pkgutil.iter_modules(charrnn.__path__)}


def test_api_results_match_commands(trained):
    model = trained()
    assert charrnn.info(model) == run_json("info", "-m", model.path)[0]
    assert "old king" in charrnn.report(model, "page.html", text="The old king").read_text()
    assert charrnn.bleu(["a b c d"], [["a b c d"]]).bleu == pytest.approx(1)
    [printed] = run_json("evaluate", "-m", model.path, "--bleu")
    assert charrnn.evaluate(model, bleu=True).writing.distinct == printed["distinct"]
