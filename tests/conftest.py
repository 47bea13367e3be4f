import compileall
import functools
import hashlib
import os
import signal

# Tests run in parallel, and tiny models gain nothing from threads.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import onnxruntime themselves

import hypothesis
import pytest
import torch
from filelock import FileLock
from samples import NAMES, PROSE

import charrnn

# Under PYTHONDONTWRITEBYTECODE, each subprocess would otherwise compile the package again.
compileall.compile_dir(charrnn.__path__[0], quiet=2)
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
if torch.cuda.is_available():
    torch.cuda.init()  # while the GPU is still visible


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch, request):
    # Most tests compare bits or count steps, which holds on a CPU only.
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CHARRNN_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("CHARRNN_MODEL", "CHARRNN_MIRROR", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session", autouse=True)
def restore_default_signal_handlers():
    """A suite that was started in the background or under nohup inherits ignored signals."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture
def book(tmp_path):
    path = tmp_path / "book.txt"
    path.write_text(PROSE, encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def train_once(tmp_path_factory, worker_id):
    """Returns a function that trains on `corpus_text` once for all the xdist workers, and returns
    the model's path. Tests must leave its run directory unmodified."""
    base_directory = tmp_path_factory.getbasetemp()
    shared_directory = base_directory if worker_id == "master" else base_directory.parent

    def train(corpus_text, corpus_name="corpus.txt", **settings):
        key = hashlib.sha256(ascii([corpus_text, sorted(settings.items())]).encode()).hexdigest()
        directory = shared_directory / f"trained-{key[:16]}"
        directory.mkdir(exist_ok=True)
        with FileLock(directory / "lock"):
            if not (directory / "finished").exists():
                corpus = corpus_text and directory / corpus_name
                if corpus:
                    corpus.write_text(corpus_text, encoding="utf-8")
                charrnn.train(corpus, out=directory / "run", force=True, **settings)
                (directory / "finished").touch()
        return directory / "run/model.safetensors"

    return train


@pytest.fixture(scope="session")
def trained(train_once):
    """Returns a function that gives a small loaded model."""

    @functools.cache
    def load_model(text=None, **settings):
        text = text or (NAMES if settings.get("lines") else PROSE)
        settings = {"steps": 120, "hidden": "32", "batch_size": 32, "device": "cpu"} | settings
        return charrnn.load(train_once(text, **settings))

    return load_model
