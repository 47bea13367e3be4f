"""Helpers that run the CLI, and reference implementations independent of the package."""

import contextlib
import functools
import json
import os
import pty
import signal
import subprocess
import sys
import tempfile
import termios
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np

import charrnn
from charrnn.checkpoint.run_directory import RunDirectory, find_corpus
from charrnn.cli import command_group
from charrnn.config import Config
from charrnn.data.token_sequence import TokenSequence
from charrnn.model.config import ModelConfig
from charrnn.training import events
from charrnn.training.dataloader import DataLoader
from charrnn.training.distributed import DistributedContext
from charrnn.training.run import Run
from charrnn.training.shards import Placement
from charrnn.training.train_step import LanguageModelStep

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "charrnn"]
_PIPE_CAPACITY = 16_384  # the minimum over Linux and macOS
_WARNINGS_IGNORED_BY_DEFAULT = (
    DeprecationWarning,
    PendingDeprecationWarning,
    ImportWarning,
    ResourceWarning,
)


def run_cli(
    *arguments, stdin=b"", stdout=None, status=0, env=None, in_subprocess=False, **popen_options
):
    """Runs the command and checks its exit status.

    It runs in this process, unless `env`, `in_subprocess` or an option of `Popen` is passed.
    If `stdout` is an open file, the output goes there and is not captured.
    """
    arguments = [*map(str, arguments)]
    stdin = stdin.encode() if isinstance(stdin, str) else stdin
    if env or in_subprocess or popen_options:
        result = subprocess.run(
            [*COMMAND, *arguments],
            input=stdin,
            stdout=stdout or subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | (env or {}),
            timeout=240,
            **popen_options,
        )
    else:
        result = _run_in_process(arguments, stdin, stdout)
    result.stdout, result.stderr = (result.stdout or b"").decode(), result.stderr.decode()
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def _run_in_process(arguments, stdin, stdout_file, stderr_file=None):
    """File descriptor 0 is a pipe, 1 and 2 are files, and warnings reach stderr as usual."""
    with (
        tempfile.TemporaryFile() as stdout,
        tempfile.TemporaryFile() as stderr,
        _open_pipe(stdin) as pipe,
        _redirect_descriptor(0, pipe),
        _redirect_descriptor(1, stdout_file or stdout),
        _redirect_descriptor(2, stderr_file or stderr),
        open(0, encoding="utf-8", closefd=False) as stdin_stream,
        mock.patch("sys.stdin", stdin_stream),
        warnings.catch_warnings(record=True, action="default") as caught_warnings,
    ):
        for category in _WARNINGS_IGNORED_BY_DEFAULT:
            warnings.simplefilter("ignore", category)
        try:
            command_group(arguments, prog_name="charrnn")
        except SystemExit as system_exit:
            status = system_exit.code
        for warning in caught_warnings:
            os.write(2, f"{warning.category.__name__}: {warning.message}\n".encode())
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, status, stdout.read(), stderr.read())


@contextlib.contextmanager
def _open_pipe(content):
    """Yields the read end of a pipe that a thread fills with `content`."""
    read_descriptor, write_descriptor = os.pipe()

    def write_content():
        with contextlib.suppress(BrokenPipeError), os.fdopen(write_descriptor, "wb") as pipe:
            pipe.write(content)

    writer = threading.Thread(target=write_content)
    writer.start()
    if len(content) <= _PIPE_CAPACITY:  # as for a subprocess, which is slow to start
        writer.join()
    with os.fdopen(read_descriptor, "rb") as pipe:
        yield pipe
    writer.join()


@contextlib.contextmanager
def _redirect_descriptor(descriptor, file):
    original = os.dup(descriptor)
    os.dup2(file.fileno(), descriptor)
    try:
        yield
    finally:
        os.dup2(original, descriptor)
        os.close(original)


def get_error_message(*arguments, status=1, **options):
    """Returns the message of a command that must fail with at most two lines and no stdout."""
    result = run_cli(*arguments, "-q", status=status, **options)
    assert result.stdout == ""
    assert 1 <= len(result.stderr.splitlines()) <= 2, result.stderr
    return result.stderr


def run_json(*arguments, **options):
    """Runs the command with --json, and parses each line as strict JSON."""

    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = run_cli(*arguments, "--json", **options).stdout.split("\n")[:-1]
    return [json.loads(line, parse_constant=reject_constant) for line in lines]


def start_cli(*arguments, command=COMMAND, **popen_options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(
        [*command, *map(str, arguments)], encoding="utf-8", **pipes | popen_options
    )


def run_on_terminal(*arguments, env=None, status=0):
    """Runs the command in this process, with stdout and stderr on a pty, and returns its output."""
    master, slave = pty.openpty()
    termios.tcsetwinsize(slave, (24, 100))

    def read_output():
        output = b""
        with contextlib.suppress(OSError):  # Linux reports EOF on a pty as EIO
            while chunk := os.read(master, 4096):
                output += chunk
        os.close(master)
        return output.decode()

    with ThreadPoolExecutor(1) as executor, mock.patch.dict(os.environ, env or {}):
        future = executor.submit(read_output)
        with os.fdopen(slave, "wb") as terminal:
            result = _run_in_process([*map(str, arguments)], b"", terminal, terminal)
    assert result.returncode == status, future.result()
    return future.result()


def make_interrupt_callback(step, signals=1, number=signal.SIGINT):
    """Returns an `on_event` callback that raises the signal `number` as `step` begins."""

    def on_event(event):
        if isinstance(event, events.Stepped) and event.step == step - 1:
            for _ in range(signals):
                signal.raise_signal(number)

    return on_event


def read_stored_split(model, part):
    """Returns the run's stored copy of the training or validation split."""
    return "".join(find_corpus(charrnn.load(getattr(model, "model", model))).read_chunks(part))


def load_run(run_directory):
    return Run.load(RunDirectory(Path(run_directory)))


class ArrayDataLoader(DataLoader):
    def get_batch(self, step):
        """Returns the batch as NumPy arrays."""
        self.load_batch(step)
        batch = self.gather_batch()
        return batch._make(None if part is None else part.cpu().numpy().copy() for part in batch)


def make_dataloader(ids, config, tokenizer=None, labels=None, model=None, **placement):
    line_end, has_items = (tokenizer.start, tokenizer.has_items) if tokenizer else (0, False)
    model = model or ModelConfig.from_settings(config, 2)
    text = TokenSequence(np.asarray(ids), labels, line_end, has_items)
    return ArrayDataLoader(lambda: text, config, model, Placement(**placement))


def make_train_step(model, ids, base=None, labels=None, device="cpu"):
    batches = make_dataloader(
        ids,
        Config.from_stored(model.settings),
        model.tokenizer,
        labels,
        model.config,
        device=device,
    )
    return LanguageModelStep(model, batches, DistributedContext(device), base)


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def read_metrics(run_directory):
    path = Path(run_directory, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def has_same_weights(left_model, right_model, tolerance=0.0, exclude=None):
    left, right = charrnn.load(left_model).weights, charrnn.load(right_model).weights
    return left.keys() == right.keys() and all(
        left[name].shape == right[name].shape
        and np.abs(left[name] - right[name]).max() <= tolerance
        for name in left.keys() - {exclude}
    )


def compute_ngram_row(model, ids, length, label=None):
    """The n-gram embedding row of the last `length` tokens, by the formula in docs/formats.md."""
    offset, label_weight, *weights = _compute_hash_coefficients(length, label is not None)
    total = sum(
        (int(token) + 1) * weight for token, weight in zip(ids[::-1], weights, strict=False)
    )
    return (offset + (label or 0) * label_weight + total) % model.config.table_rows


@functools.cache
def _compute_hash_coefficients(length, has_label):
    exponent = 100 + 50 * (2 * length + has_label)
    return [pow(48271, exponent + 3 * n, 2**31 - 1) for n in range(length + 2)]


def compute_reference_inputs(model, ids, label):
    config, params = model.config, model.weights
    token_inputs = np.eye(len(model.tokenizer))[ids]
    if config.embedding:
        embedding = 4 * params["head.weight"] if config.tied else params["tokens.embedding"]
        token_inputs = token_inputs @ embedding
    features = np.zeros((len(ids), config.feature_width))
    for position in range(len(ids)):
        rows = [compute_ngram_row(model, ids[: position + 1], n) for n in config.ngrams]
        rows += [
            compute_ngram_row(model, ids[: position + 1], n, label) for n in config.label_ngrams
        ]
        for row in rows:
            features[position] += params["ngrams.values"][row] * float(params["ngrams.scales"][row])
    if label:
        features += params["labels.embedding"][label - 1]
    return np.hstack([token_inputs, features])


def compute_reference_logits(model, ids, label=0, copying=True):
    """Reference forward pass in float64, on one-hot vectors, from a zero state."""
    weights = {name: weight.astype(float) for name, weight in model.weights.items()}
    sequence = compute_reference_inputs(model, ids, label)
    for index, width in enumerate(model.config.hidden):
        params = {
            name.split(".")[-1]: weight
            for name, weight in weights.items()
            if name.startswith(f"ahead.{index}.")
        }
        blocks = [params["table"].T] if "table" in params else []
        blocks += [params["input"]] if "input" in params else []
        input_weight = np.hstack(blocks)
        h, c, outputs = np.zeros(width), np.zeros(width), []
        for x in sequence:
            input_term = input_weight @ x + params["bias"]
            recurrent_term = params["recurrent"] @ h + params.get("recurrent_bias", 0)
            if model.config.cell == "lstm":
                i, f, g, o = np.split(input_term + recurrent_term, 4)
                c = _apply_sigmoid(f) * c + _apply_sigmoid(i) * np.tanh(g)
                h = _apply_sigmoid(o) * np.tanh(c)
            elif model.config.cell == "gru":
                r, z, _ = np.split(_apply_sigmoid(input_term + recurrent_term), 3)
                n = np.tanh(input_term[2 * width :] + r * recurrent_term[2 * width :])
                h = z * h + (1 - z) * n
            elif model.config.cell == "rnn":
                h = np.tanh(input_term + recurrent_term)
            else:
                h = np.maximum(input_term + recurrent_term, 0)
            outputs.append(h)
        sequence = np.array(outputs)
    logits = sequence @ weights["head.weight"].T + weights["head.bias"]
    if model.config.context and copying:
        return _apply_copy_head(model, ids, sequence, logits)
    return logits


def find_reference_matches(config, ids):
    """After the last of `ids`, by the rule in docs/formats.md: (candidate, kind) for each slot."""
    text, slots = np.asarray(ids, "<u4").tobytes().decode("utf-32-le", "surrogatepass"), {}
    for column, length in enumerate(config.match_lengths):
        distances, distance = [], 0
        while len(distances) < 3 and length < len(text):
            position = text.rfind(text[-length:], 0, len(text) - distance - 1)
            distance = len(text) - length - position
            if position < 0 or distance > config.context:
                break
            distances.append(distance)
        candidates = [int(ids[-distance]) for distance in distances]
        for rank, (distance, candidate) in enumerate(zip(distances, candidates, strict=True)):
            bucket = min(7, (distance.bit_length() - 1) // 2)
            slots[rank, column] = candidate, 1 + bucket + 8 * (candidates.count(candidate) - 1)
    columns = range(len(config.match_lengths))
    return [slots.get((rank, column), (0, 0)) for rank in range(3) for column in columns]


def _apply_copy_head(model, ids, outputs, logits):
    params = {
        name.removeprefix("copy."): weight.astype(float) for name, weight in model.weights.items()
    }
    probs = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    ids = np.asarray(ids, "<u4")
    for position, output in enumerate(outputs):
        matches = find_reference_matches(model.config, ids[: position + 1])
        hidden = params["hidden.weight"] @ output + params["hidden.bias"]
        hidden += sum(
            params["kinds.embedding"][25 * n + kind] for n, (_, kind) in enumerate(matches)
        )
        gates = params["gate.weight"] @ np.maximum(hidden, 0) + params["gate.bias"]
        for (candidate, kind), gate in zip(matches, gates, strict=True):
            probs[position, candidate] += np.exp(min(gate, 20)) if kind else 0
    return np.log(probs)


def compute_reference_losses(model, text, label=0):
    """The negative log-likelihood of each character of `text`, after the start token."""
    ids = [model.tokenizer.characters.find(c) + 1 for c in model.tokenizer.bos_token + text]
    if model.config.windowed:
        windows = [(*ids[max(0, end - model.config.window) : end],) for end in range(1, len(ids))]
        last_logits = {x: compute_reference_logits(model, [*x], label)[-1] for x in {*windows}}
        logits = np.array([last_logits[window] for window in windows])
    else:
        logits = compute_reference_logits(model, ids[:-1], label)
    targets = np.array(ids[1:])
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(targets)), targets]
    return losses + (targets == 0) * 21 * np.log(2)


def has_loop(text):
    """Whether 120 or more characters repeat at least 3 times with a period of at most 1,000."""
    code_points = np.array([ord(character) for character in text])
    for period in range(1, min(1000, len(text) // 3) + 1):
        mismatches = np.flatnonzero(
            np.r_[True, code_points[period:] != code_points[:-period], True]
        )
        if np.diff(mismatches).max() - 1 + period >= max(120, 3 * period):
            return True
    return False


def _apply_sigmoid(x):
    return 1 / (1 + np.exp(-x))
