import dataclasses
import gc
import multiprocessing
import pickle
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import compute_reference_logits, compute_reference_losses
from samples import LABELLED, PROSE, WITH_TABLE

import charrnn
from charrnn.evaluation import classify
from charrnn.inference import device, onnx_runtime, scoring
from charrnn.inference.engine import Engine

LINES = PROSE.splitlines()


def copy_model(model):
    """Returns a model with the same weights and no cached engine."""
    return dataclasses.replace(model)


def test_repeated_calls_compile_once(trained, monkeypatch):
    model, sessions, build = copy_model(trained()), [], onnx_runtime._Session
    monkeypatch.setattr(onnx_runtime, "_Session", lambda *x: sessions.append(x) or build(*x))
    monkeypatch.setattr(device, "_MIN_COMPILED_FLOPS", 0)
    counts = []
    for _ in range(3):
        charrnn.sample(model, length=50, rng_seed=0)
        charrnn.score(model, LINES * 4)
        counts.append(len(sessions))
    assert counts[0] == counts[2] > 0


def test_result_is_independent_of_earlier_calls(trained):
    def compute_results():
        return charrnn.score(model, LINES[:9]), list(charrnn.generate(model, rng_seed=0))

    model = copy_model(trained())
    first = compute_results()
    charrnn.sample(model, length=5000, temperature=1)
    charrnn.score(model, LINES * 4)
    assert compute_results() == first


def test_engine_is_freed_with_model_and_not_pickled(trained):
    model = copy_model(trained())
    engine = Engine.create_for_scoring(model, stream=True)
    scores = engine.score(LINES[:2])
    copy = pickle.loads(pickle.dumps(model))
    assert Engine.create_for_scoring(copy).score(LINES[:2]).log_probs == pytest.approx(
        scores.log_probs, abs=1e-4
    )
    reference = weakref.ref(engine)
    del engine
    gc.collect()
    assert reference() is Engine.create_for_scoring(model, stream=True)
    del model
    assert reference() is None


def test_threads_share_an_engine(trained, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    model = copy_model(trained(**WITH_TABLE))

    def run_job(seed):
        text = charrnn.samples(
            model, count=1 + seed % 2, length=60, top_k=9, rng_seed=seed, precision="int8"
        )
        return text, [x.bits for x in charrnn.score(model, LINES[seed:], precision="int8")]

    with ThreadPoolExecutor(4) as pool:
        concurrent_results = list(pool.map(run_job, range(8)))
    assert concurrent_results == list(map(run_job, range(8)))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_forked_process_does_not_deadlock(trained, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    model = copy_model(trained())
    charrnn.score(model, LINES * 2)
    child = multiprocessing.get_context("fork").Process(
        target=charrnn.score, args=(model, LINES * 2)
    )
    child.start()
    child.join(60)
    status = child.exitcode
    child.kill()
    assert status == 0


@pytest.mark.parametrize("settings", [{}, LABELLED])
def test_score_is_independent_of_row_index_in_stream(settings, trained):
    model = copy_model(trained(**settings))
    rows = (line for other in LINES[:80] for line in ("kilo", other))
    assert len({x.bits for x in charrnn.score(model, rows) if x.text == "kilo"}) == 1


def test_score_is_independent_of_row_index_in_long_list(trained):
    results = charrnn.score(copy_model(trained()), ["kilo", "A dog"] * 30_000)
    assert np.ptp([x.bits for x in results[::2]]) == 0


@pytest.mark.parametrize("max_tokens", [1, 1 << 19])
def test_score_conditions_on_label_or_marginalizes(max_tokens, trained, monkeypatch):
    monkeypatch.setattr(scoring, "_MAX_COPIED_TOKENS", max_tokens)
    model, texts, labels = trained(**LABELLED), ["kiloov", "", "baЖ", "dois", "z"], [0, 0, 3, 0, 1]
    expected = []
    for text, label in zip(texts, labels, strict=True):
        label_log_probs = -np.array(
            [compute_reference_losses(model, text + "\n", n) for n in (1, 2, 3)]
        )
        log_marginal = np.log(model.label_priors @ np.exp(label_log_probs.cumsum(1)))
        expected.append(label_log_probs[label - 1] if label else np.diff(log_marginal, prepend=0))
    scores = Engine.create_for_scoring(model).score(texts, np.array(labels))
    assert scores.log_probs - scores.spelling == pytest.approx(np.concatenate(expected), abs=1e-4)
    totals = scores.compute_totals()
    assert totals.nll + totals.spelling == pytest.approx([-x.sum() for x in expected], abs=1e-4)


def test_context_is_read_but_not_scored(trained):
    scores = Engine.create_for_scoring(trained()).score(
        ["cat", "", "dog"], contexts=["The ", "A", ""]
    )
    expected = [
        *compute_reference_losses(trained(), "The cat")[4:],
        *compute_reference_losses(trained(), "dog"),
    ]
    assert -scores.log_probs == pytest.approx(expected, abs=1e-4)
    assert scores.lengths.tolist() == [3, 0, 3]


def test_label_posterior_follows_bayes_rule(trained):
    model, prompts = trained(**LABELLED), ["kiloi", "", "bado", "kiloi"]
    posterior = Engine.create_for_scoring(model).compute_label_posterior(prompts)
    for prompt, actual in zip(prompts, posterior, strict=True):
        nlls = [
            compute_reference_losses(model, prompt, n).sum() if prompt else 0 for n in (1, 2, 3)
        ]
        joint = model.label_priors * np.exp(-np.array(nlls))
        assert actual == pytest.approx(joint / joint.sum(), abs=1e-5)


def test_memory_does_not_grow_with_texts_times_labels(monkeypatch):
    monkeypatch.setattr(scoring, "_MAX_COPIED_TOKENS", 1 << 13)
    monkeypatch.setattr(classify, "_MAX_PROBS_SIZE", 1 << 12)
    labels = [f"L{n % 500}" for n in range(3000)]
    items = [f"{n:x}" for n in range(3000)]
    model = charrnn.load(
        charrnn.train(
            items=items, labels=labels, steps=1, hidden=2, ngrams="none", valid_fraction=0
        ).model
    )

    def measure_peak_memory(count):
        rows = "".join(f"{x},{y}\n" for x, y in zip(items[:count], labels, strict=False))
        tracemalloc.start()
        charrnn.evaluate(model, text="\n".join(items[:count]))
        charrnn.evaluate(model, text="a,b\n" + rows, column="a", label_column="b", format="csv")
        for _ in classify.classify(model, [items[:count]]):
            pass
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    measure_peak_memory(20)  # compiles
    assert measure_peak_memory(160) < 1.5 * measure_peak_memory(20)


def count_forward_tokens(engine, monkeypatch):
    lengths, forward = [], engine.backend.forward

    def record(ids, *arguments, **keywords):
        lengths.append(len(ids))
        return forward(ids, *arguments, **keywords)

    monkeypatch.setattr(engine.backend, "forward", record)
    return lengths


def test_prefill_reads_only_the_end_of_a_long_prompt(monkeypatch):
    engine = Engine.create_for_scoring(charrnn.load("demo"), stream=True)
    prompt = "Zorblax met Quenthia. " + (PROSE * 9)[:4000] + " Then Quenthia met Zorbl"
    expected = engine.prefill([""])
    for tokens in engine.model.tokenizer.encode(prompt).astype(int)[:, None]:
        expected = engine.step(tokens, expected[1])
    short_logits = engine.prefill(["The"])[0]
    lengths = count_forward_tokens(engine, monkeypatch)
    logits = engine.prefill(["The", prompt])[0]
    assert sum(lengths) < 1300
    assert logits == pytest.approx(np.vstack([short_logits, expected[0]]), abs=0.01)
    assert engine.model.tokenizer.symbols[logits[1].argmax()] == "a"


@pytest.mark.parametrize("settings", [{}, {"state": "reset"}])
def test_prefill_reads_all_that_the_state_depends_on(settings, trained):
    model = trained(**settings, context=0, ngrams="none")
    weights = {name: weight.copy() for name, weight in model.weights.items()}
    # Unit 0 never forgets, and only "T" adds to it.
    input_gate, forget_gate, candidate, output_gate = gates = np.arange(4) * 32
    weights["ahead.0.recurrent"][gates] = weights["ahead.0.table"][:, gates] = 0
    weights["ahead.0.bias"][[input_gate, forget_gate, candidate, output_gate]] = 30, 30, 0, 30
    weights["ahead.0.table"][model.tokenizer.index("T"), candidate] = 30
    model = dataclasses.replace(model, weights=weights)
    prompt = "T" + "a cat " * 500
    ids = model.tokenizer.encode_prompt(prompt)[-model.config.window if settings else 0 :]
    logits = Engine.create_for_scoring(model).prefill([prompt])[0]
    assert logits[0] == pytest.approx(compute_reference_logits(model, ids)[-1], abs=1e-4)


@pytest.mark.parametrize("settings", [{}, LABELLED, {"state": "reset"}])
def test_step_splits_a_batch_above_max_batch(settings, trained, monkeypatch):
    engine = Engine.create_for_scoring(trained(**settings)).marginalize_labels()
    prompts = ["ka", "", "lolo l", "the", "i"]
    expected = engine.prefill([prompt + "o" for prompt in prompts])[0]
    monkeypatch.setattr(engine.backend, "max_batch", 2)
    tokens = np.full(len(prompts), engine.model.tokenizer.index("o"))
    assert engine.step(tokens, engine.prefill(prompts)[1])[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("settings", [{}, {"state": "reset"}, {"bidirectional": True, "steps": 1}])
def test_threaded_scores_equal_single_threaded(settings, trained, monkeypatch):
    def score(thread_count):
        monkeypatch.setenv("OMP_NUM_THREADS", str(thread_count))
        engine = Engine.create_for_scoring(copy_model(trained(**settings)), stream=True)
        engine.backend.min_batch = 2
        return engine.score([PROSE[:9000], *LINES[:40]]).log_probs

    np.testing.assert_allclose(score(3), score(1), atol=1e-5)
