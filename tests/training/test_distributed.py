"""Training on two ranks, compared with one process."""

import json
import os
import sys
import time
from pathlib import Path

import pytest
import torch
from forked import LOOPBACK_INTERFACE, run_two_ranks, start_two_ranks
from harness import has_same_weights, load_run, read_metrics, run_cli, start_cli, wait_until
from samples import NAMES, PAIRS_TSV
from simulated_gpu import simulated_gpu
from training_helpers import REGULARIZED_OPTIONS

import charrnn
from charrnn.training.distributed import init_distributed
from charrnn.training.train_step import LanguageModelStep, TrainStep

LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]


@pytest.fixture(autouse=True)
def use_loopback_interface(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)


def start_torchrun(*arguments):
    return start_cli("train", *arguments, command=[*TORCHRUN, *LOOPBACK, "-m", "charrnn"])


def test_two_ranks_match_one_across_signal_and_resume(book):
    book.write_text(NAMES)
    arguments = [
        book,
        "--steps",
        150,
        "--valid-every",
        15,
        "--optimizer",
        "adamw",
        "--ngrams",
        "2,4",
    ]
    arguments += ["--device", "cpu", *REGULARIZED_OPTIONS]
    run_cli("train", *arguments, "-o", "one")
    process = start_torchrun(*arguments, "-o", "two")
    try:
        wait_until(lambda: read_metrics("two") or process.poll() is not None)
    finally:
        process.terminate()
    assert process.communicate()[1].count("--resume -o two") == 1
    assert 10 <= load_run("two").step < 150
    output, errors = run_two_ranks("train", *arguments, "-o", "two", "--resume", "--json")
    assert json.loads(output)["steps"] == 150, errors
    assert errors.count("2 processes") == 1
    assert has_same_weights("one", "two", tolerance=2e-3, exclude="ngrams.values")
    for one, two in zip(read_metrics("one"), read_metrics("two"), strict=True):
        assert two["train_loss"] == pytest.approx(one["train_loss"], abs=1e-3)


def test_two_ranks_match_one_on_pairs():
    long_pair = "x" * 400 + "\ty\n"  # fills a batch, so that one rank has no pair
    Path("pairs.tsv").write_text(PAIRS_TSV[: PAIRS_TSV.index("\n", 6000) + 1] + long_pair)
    settings = {"source_column": "given", "target_column": "tidy", "hidden": "16,8", "epochs": 1}
    settings |= {"batch_size": 9, "dropout": 0.2, "optimizer": "sgd", "device": "cpu"}
    charrnn.train("pairs.tsv", out="one", valid_fraction=0, **settings)
    arguments = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    _, errors = run_two_ranks("train", "pairs.tsv", "--valid-fraction=0", "-o", "two", *arguments)
    assert "2 processes" in errors
    assert has_same_weights("one", "two", tolerance=1e-3)


def fail_on_second_rank():
    torch.distributed.destroy_process_group = lambda: time.sleep(999)
    if os.environ["RANK"] == "1":
        TrainStep.step = lambda *_: 1 / 0


def test_failing_rank_exits_without_waiting_for_other_ranks(book):
    options = ["--steps", 9, "--hidden", 8, "--device", "cpu"]
    first_rank, second_rank = start_two_ranks("train", book, *options, setup=fail_on_second_rank)
    try:
        wait_until(lambda: not second_rank.process.is_alive())
    finally:  # as torchrun does once a rank has failed
        first_rank.process.kill()
        second_rank.process.kill()
    first_rank.wait()
    status, _, errors = second_rank.wait()
    assert status == 1 and "ZeroDivisionError" in errors


def add_nondeterminism():
    """Rank 1 perturbs its n-gram embedding in each step, as a nondeterministic kernel would."""
    rank, snapshots = int(os.environ["RANK"]), []
    take_step, get_state = LanguageModelStep.step, LanguageModelStep.state_dict

    def step_with_noise(self, *arguments):
        take_step(self, *arguments)
        self.ngram_embedding.values += 1e-4 * rank
        self.ngram_embedding.accumulators += 1e-4 * rank

    def record_embedding(self, **options):
        state, embedding = get_state(self, **options), self.ngram_embedding
        snapshots.append(torch.cat([embedding.values.flatten(), embedding.accumulators]))
        torch.save(torch.stack(snapshots), f"rank{rank}.pt")
        return state

    LanguageModelStep.step, LanguageModelStep.state_dict = step_with_noise, record_embedding


def test_ranks_have_equal_ngram_embeddings_at_each_save(book):
    options = ["--steps", 12, "--valid-every", 4, "--hidden", 8, "--ngrams", "2,3"]
    run_two_ranks("train", book, "--device", "cpu", *options, setup=add_nondeterminism)
    first_rank, second_rank = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    assert not torch.equal(first_rank[0], first_rank[-1])
    assert torch.equal(first_rank, second_rank)


def test_process_group_is_bound_to_local_gpu(monkeypatch):
    calls = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    monkeypatch.setattr(
        torch.distributed,
        "init_process_group",
        lambda backend, **options: calls.append((backend, str(options["device_id"]))),
    )
    with simulated_gpu(), init_distributed("cuda") as distributed:
        assert calls == [("nccl", distributed.device)] and distributed.device == "cuda:1"
