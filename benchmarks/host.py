"""Measures the host's work for each training token, with the plan for a large GPU. Needs no GPU.

python benchmarks/host.py FILE [FILE ...] [--lines] [--threads N]

The loader runs as it would beside a GPU, with host memory in place of the GPU's. The work that a
CUDA graph replays is left out. Times are CPU time over all threads, unless marked as wall time.
"""

import argparse
import tempfile
import time
from pathlib import Path

import charrnn
from charrnn.checkpoint.run_directory import find_corpus
from charrnn.training.dataloader import DataLoader, get_steps_per_epoch
from charrnn.training.hardware import LARGE_GPU
from charrnn.training.hyperparameters import HyperparameterPlanner
from charrnn.training.shards import Placement


def time_epoch(loader: DataLoader, epoch: int) -> str:
    config = loader.config
    step_count = int(get_steps_per_epoch(config, len(loader.text)))
    token_count = step_count * config.batch_size * config.window
    start_cpu_time, start_time = time.process_time(), time.perf_counter()
    loader.start_epoch(epoch * step_count)
    for step in range(epoch * step_count, (epoch + 1) * step_count):
        loader.load_batch(step)
    cpu_seconds, seconds = time.process_time() - start_cpu_time, time.perf_counter() - start_time
    return (
        f"{1e9 * cpu_seconds / token_count:6.1f} ns a token,"
        f" {1e3 * cpu_seconds / step_count:5.2f} ms a step,"
        f" {token_count / seconds / 1e6:5.1f}M tokens a second of wall time"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--lines", action="store_true")
    parser.add_argument("--threads", type=int, default=2, help="for finding matches")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        settings = {"steps": 1, "hidden": 8, "init_from": "none", "lines": arguments.lines}
        result = charrnn.train(arguments.files, out=directory, device="cpu", **settings)
        corpus = find_corpus(charrnn.load(result.model))
        config, model, _ = HyperparameterPlanner(
            {}, corpus.info, len(corpus.tokenizer), gpu=True, workers=1, profile=LARGE_GPU
        ).complete()
        print(f"{corpus.info.train_tokens:,} tokens, {config.batch_size} x {config.window} a step")
        for name, corpus_bytes in (("resident", float("inf")), ("too large for the device", 0)):
            placement = Placement("cpu", corpus_bytes, arguments.threads)
            loader = DataLoader.from_corpus(corpus, config, model, placement)
            for epoch in range(2):
                print(f"{name:24} epoch {epoch + 1}: {time_epoch(loader, epoch)}", flush=True)
            del loader


if __name__ == "__main__":
    main()
