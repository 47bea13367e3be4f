"""Models of pairs: training, `translate`, and their figures."""

import functools
import itertools
import math
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sacrebleu
from harness import (
    get_error_message,
    has_same_weights,
    make_interrupt_callback,
    read_stored_split,
    run_cli,
    run_json,
    start_cli,
)
from hypothesis import given
from hypothesis import strategies as st
from samples import PAIRS, PAIRS_TSV, PHONES

import charrnn
from charrnn.evaluation.evaluate import compute_error_rate

COLUMNS = {"source_column": "given", "target_column": "tidy"}
TINY = {"hidden": "8,12", "steps": 30, "batch_size": 8, "device": "cpu"}


@pytest.fixture(scope="module")
def name_model(train_once):
    settings = {"hidden": "48,48", "steps": 360, "batch_size": 16, "device": "cpu"}
    return train_once(PAIRS_TSV, "names.tsv", **COLUMNS, **settings)


@pytest.fixture(scope="module")
def phone_model(train_once):
    settings = TINY | {"hidden": "32", "steps": 160, "batch_size": 24}
    return charrnn.load(train_once(None, pairs=PHONES, **settings))


def compute_reference_bits(model, source, target):
    """By the equations in docs/formats.md, in float64, for characters that sources have."""
    w, tokenizer = {name: x.astype(float) for name, x in model.weights.items()}, model.tokenizer

    def apply_linear(name, x):
        return w[f"{name}.weight"] @ x + w[f"{name}.bias"]

    def apply_softmax(x):
        return np.exp(x) / np.exp(x).sum()

    def run_lstm(name, xs):
        h = c = np.zeros(w[f"{name}.recurrent"].shape[1])
        for x in xs:
            gates = w[f"{name}.input"] @ x + w[f"{name}.recurrent"] @ h + w[f"{name}.bias"]
            i, f, _, o = np.split(1 / (1 + np.exp(-gates)), 4)
            c = f * c + i * np.tanh(np.split(gates, 4)[2])
            yield (h := o * np.tanh(c))

    def fold(character):
        return unicodedata.normalize("NFD", character.casefold())[0]

    def score_positions(name, x, index):
        query, read, before = apply_linear(name, x), ["\n", *written[:index]], "\n" + source
        alignments = [
            [
                math.sqrt(1 - decay)
                * sum(
                    decay**back * (fold(read[index - back]) == fold(before[source_index - back]))
                    for back in range(min(index, source_index) + 1)
                )
                for decay in (0.6, 0.95)
            ]
            for source_index in range(len(before))
        ]
        return memory @ query[:-2] / math.sqrt(len(query) - 2) + alignments @ query[-2:]

    words = [word + " " for word in model.corpus.target_words]
    symbols, written = tokenizer.symbols + words, []
    for word in target.split(" "):
        written += [word + " "] if word + " " in words else [*word, " "]
    written = written[:-1] if written[-1] == " " else written
    ids, target_ids = tokenizer.encode(source + "\n"), [*map(symbols.index, [*written, "\n"])]
    xs = w["source.embedding"][ids]
    for n in range(len(model.config.encoder)):
        back = [*run_lstm(f"encoder.back.{n}", xs[::-1])][::-1]
        xs = np.hstack([[*run_lstm(f"encoder.ahead.{n}", xs)], back])
    memory = np.array([apply_linear("memory", x) for x in xs])
    xs, contexts = w["tokens.embedding"][[tokenizer.start, *target_ids[:-1]]], []
    for n in range(len(model.config.hidden)):
        outputs = [*run_lstm(f"ahead.{n}", xs)]
        weights = [
            apply_softmax(score_positions(f"attention.{n}", x, index))
            for index, x in enumerate(outputs)
        ]
        contexts.append(weights @ memory)
        xs = np.hstack([outputs, contexts[-1]])
    bits, columns = 0, np.r_[np.arange(len(symbols)), ids]
    for index, x in enumerate(np.hstack([outputs, *contexts])):
        x = np.tanh(apply_linear("join", x))
        probs = apply_softmax(np.r_[apply_linear("head", x), score_positions("pointer", x, index)])
        bits -= math.log2(probs[columns == target_ids[index]].sum())
    return bits


def test_scores_match_reference_equations_in_any_batch(name_model):
    model = charrnn.load(name_model)
    pairs = [*PAIRS[:4], ("ka", "Lo Ka"), ("bababababa, ki ki ki, lo", "Ki")]
    expected = [compute_reference_bits(model, *pair) for pair in pairs]
    assert [x.bits for x in charrnn.score(model, pairs)] == pytest.approx(expected, abs=2e-3)
    [alone] = charrnn.score(model, ["ka\tLo Ka"], tokens=True)
    assert "".join(x.text for x in alone.tokens) == "Lo Ka" and alone.worst.start >= 3
    assert sum(x.bits for x in alone.tokens) == pytest.approx(expected[4], abs=2e-3)


def test_phones_are_tokens_and_other_words_are_spelled(phone_model):
    assert {*phone_model.corpus.target_words} == {x for _, phones in PHONES for x in phones.split()}
    pairs = [*PHONES[:3], ("ba", "bɑː"), ("za", "ts  ɑː tsɛ oʊ"), ("a", "ɑː")]
    expected = [compute_reference_bits(phone_model, *pair) for pair in pairs]
    scores = charrnn.score(phone_model, pairs)
    assert [x.bits for x in scores] == pytest.approx(expected, abs=5e-3)
    assert charrnn.evaluate(phone_model).exact > 0.8
    [results] = charrnn.translate(phone_model, ["zoka"], top=20)
    assert results.translation == "ts oʊ k ʰ ɑː"
    assert len({x.translation for x in results.candidates}) == 20


def test_dates_get_no_word_tokens():
    dates = itertools.product(range(1, 13), range(1, 29), (1999, 2000))
    pairs = [(f"{y}-{m:02}-{d:02}", f"{d} {m} {y}") for m, d, y in dates]
    model = charrnn.load(charrnn.train(pairs=pairs, **TINY | {"steps": 1}).model)
    assert not model.corpus.target_words


def test_fine_tuning_extends_phone_vocabulary(phone_model):
    pairs = [(source + "ñ", target + " ɲ") for source, target in PHONES[:200]]
    tuned = charrnn.load(charrnn.train(pairs=pairs, init_from=phone_model, steps=1, lr=1e-9).model)
    assert tuned.corpus.target_words == (*phone_model.corpus.target_words, "ɲ")
    before, after = ([x.bits for x in charrnn.score(m, PHONES[:9])] for m in (phone_model, tuned))
    assert after == pytest.approx(before, abs=0.05)


def test_large_batch_equals_single_translations(phone_model, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    sources = [a[::-1] + b for (a, _), (b, _) in itertools.product(PHONES[::20], repeat=2)]
    assert len(sources) > 1024
    together = charrnn.translate(phone_model, sources)[::97]
    alone = [charrnn.translate(phone_model, [x.text])[0] for x in together]
    assert [x.translation for x in together] == [x.translation for x in alone]
    assert [x.probability for x in together] == pytest.approx([x.probability for x in alone], 1e-3)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_resume_is_exact_and_numpy_matches_torch(cell):
    settings = TINY | {"pairs": PAIRS[:100], "cell": cell, "dropout": 0.2, "valid_fraction": 0.2}
    whole = charrnn.train(out="whole", **settings)
    for step in (2, 17):
        with pytest.raises(KeyboardInterrupt):
            charrnn.train(
                out="cut", resume=True, on_event=make_interrupt_callback(step), **settings
            )
    charrnn.train(out="cut", resume=True, device="cpu")
    assert has_same_weights("whole", "cut")
    assert charrnn.evaluate("whole").loss == pytest.approx(whole.valid_loss, rel=1e-5)


def test_model_reorders_and_copies_unknown_character(name_model):
    assert charrnn.evaluate(name_model).exact > 0.8
    results = charrnn.translate(name_model, ["doøki, laña", "DOKI, LANA", "", None, "doki, lana"])
    assert [x.translation for x in results] == ["Laña Doøki", "Lana Doki", "", "", "Lana Doki"]
    assert results[0].probability > 0.3 and math.isnan(results[2].probability)


def test_beam_search_equals_exhaustive_search():
    rng = np.random.default_rng(0)
    pairs = [["".join(rng.choice([*"ab"], rng.integers(1, 4))) for _ in "st"] for _ in range(300)]
    model = charrnn.train(pairs=pairs, **TINY).model
    all_targets = ["".join(x) for n in range(1, 7) for x in itertools.product("ab", repeat=n)]
    for result in charrnn.translate(model, ["a", "ba", "abb"], top=8):
        scores = charrnn.score(model, [(result.text, target) for target in all_targets])
        expected = sorted(
            zip((2**-x.bits for x in scores), all_targets, strict=True), reverse=True
        )[:8]
        assert [x.translation for x in result.candidates] == [x for _, x in expected]
        assert [x.probability for x in result.candidates] == pytest.approx(
            [x for x, _ in expected], rel=1e-4
        )
        assert charrnn.translate(model, [result.text])[0].translation == expected[0][1]


def test_source_stays_in_one_split_across_fine_tuning():
    pairs = [(source, target + mark) for source, target in PAIRS[:150] for mark in "!?"]
    pairs += [("common", "Common")] * 200
    base = charrnn.train(pairs=pairs, valid_fraction=0.3, **TINY | {"steps": 1})
    extra_options = [(source, "other") for source, _ in PAIRS[:400]]
    tuned = charrnn.train(pairs=extra_options, init_from=base.model, valid_fraction=0.1, steps=1)
    train, valid, later = (
        [line.split("\t")[0] for line in read_stored_split(*x).splitlines()]
        for x in ((base, "train"), (base, "valid"), (tuned, "valid"))
    )
    assert len(train + valid) == len(pairs) and valid and later
    assert not set(train) & {*valid, *later}


def test_evaluate_accepts_any_target_of_source(name_model):
    sources = ["doki, lana", "bale, mite", "ruko, sa"]
    one, two, three = (x.translation for x in charrnn.translate(name_model, sources))
    lines = [
        (sources[0], "Wrong"),
        (sources[0], one),
        (sources[1], two + "xx"),
        (sources[2], three),
    ]
    text = "".join(f"{source}\t{target}\n" for source, target in lines)
    result = charrnn.evaluate(name_model, text=text, bleu=True, tokenize="char")
    assert result.exact == pytest.approx(2 / 3)
    assert result.cer == pytest.approx(2 / len(one + two + "xx" + three))
    assert result.wer == pytest.approx(1 / len(f"{one} {two} {three}".split()))
    assert result.characters == sum(len(target) + 1 for _, target in lines)
    references = [["Wrong", two + "xx", three], [one, None, None]]
    expected = sacrebleu.corpus_bleu([one, two, three], references, tokenize="char").score
    assert result.writing.bleu == pytest.approx(expected / 100)


@given(st.text("abé", max_size=7), st.text("abé", min_size=1, max_size=7))
def test_error_rate_equals_edit_distance(one, other):
    @functools.cache
    def compute_edit_distance(a, b):
        if not (a and b):
            return len(a + b)
        return min(
            compute_edit_distance(a[1:], b) + 1,
            compute_edit_distance(a, b[1:]) + 1,
            compute_edit_distance(a[1:], b[1:]) + (a[0] != b[0]),
        )

    expected = compute_edit_distance(one, other) / len(other)
    assert compute_error_rate([one], [[other]], list) == expected
    one, other = (" ".join(letter * 3 for letter in word) for word in (one, other))
    assert compute_error_rate([one], [[other]], str.split) == expected


def test_unknown_accented_letter_is_read_as_its_base_letter(phone_model):
    accented, plain = charrnn.translate(phone_model, ["zókÀ", "zoka"], top=3)
    assert accented.text == "zókÀ" and dict(accented.candidates) == pytest.approx(
        dict(plain.candidates), rel=1e-4
    )


def test_unfamiliar_sources_get_one_warning_of_each_kind(phone_model, caplog):
    charrnn.translate(phone_model, [source.upper() for source, _ in PHONES])
    assert not caplog.records
    list(charrnn.translate(phone_model, iter(["ba", "привет", "ba" * 9, "ж", "ki" * 20])))
    unknown, too_long = caplog.messages
    assert "'п'" in unknown and "characters" in too_long


def test_command_outputs_every_row_in_order(name_model):
    process = run_cli(
        "translate", "-m", name_model, stdin=f"doki, lana\n\n{'a' * 1001}\nsa, lo\n", status=1
    )
    assert (
        process.stdout.split("\n")[:3] == ["Lana Doki", "", ""] and process.stdout.count("\n") == 4
    )
    assert "row 3" in process.stderr and "1,000" in process.stderr
    [full, empty] = run_json("translate", "-m", name_model, "--top", 2, stdin="doki, lana\n \n")
    assert full["candidates"][0] == {key: full[key] for key in ("translation", "probability")}
    assert empty == {"text": " ", "translation": "", "probability": None, "candidates": []}
    Path("people.csv").write_text('id,given\n007,"doki, lana"\n')
    table = run_cli("translate", "people.csv", "-m", name_model, "--append").stdout
    assert table.startswith('id,given,translation,probability\n007,"doki, lana",Lana Doki,')


def test_side_length_is_measured_after_normalization(name_model):
    doubled = "\u0958" * 900 + "😀"  # NFC makes each of these letters two characters
    rows = [f"{doubled}\t😀", "sa" + " " * 1000 + "\tSa"]
    assert [math.isnan(x.bits) for x in charrnn.score(name_model, rows)] == [True, False]


def test_line_with_third_column_is_rejected(name_model):
    rows = ["sa, lo\tLo Sa\t7", "sa, lo\tLo Sa\t"]
    assert [math.isnan(x.bits) for x in charrnn.score(name_model, rows)] == [True, False]
    with pytest.raises(charrnn.CharrnnError, match="one tab"):
        charrnn.evaluate(name_model, text=rows[0])


def test_pairs_accept_data_frame_dict_and_missing_values(name_model):
    frame = pd.DataFrame(pairs := [*dict(PAIRS[:20]).items()], columns=["given", "tidy"])
    expected = charrnn.score(name_model, pairs)
    for table in (frame, frame.to_numpy(), dict(pairs)):
        assert charrnn.score(name_model, table) == expected
    assert all(math.isnan(x.bits) for x in charrnn.score(name_model, [None, math.nan]))
    for values in (frame, [*pairs, None]):
        run = charrnn.train(pairs=values, valid_fraction=0, **TINY | {"steps": 1})
        assert sorted(read_stored_split(run, "train").splitlines()) == sorted(map("\t".join, pairs))


def test_pipe_is_answered_immediately_without_torch(name_model):
    command = [sys.executable, "-X", "importtime", "-m", "charrnn"]
    with Path("imports").open("w") as imports:
        process = start_cli("translate", "-m", name_model, command=command, stderr=imports)
        print("doki, lana", file=process.stdin, flush=True)
        assert process.stdout.readline() == "Lana Doki\n"
        process.communicate()
    assert "numpy" in (log := Path("imports").read_text()) and " torch\n" not in log


def test_table_reads_same_from_file_and_pipe():
    Path("pairs.tsv").write_text(table := PAIRS_TSV.partition("\n")[2] + "no target\t\n")
    model = charrnn.train("pairs.tsv", source_column=2, target_column=1, **TINY).model
    result = charrnn.evaluate(model, "pairs.tsv")
    assert result.characters == sum(len(source) + 1 for source, _ in PAIRS)
    assert run_json("evaluate", "-", "-m", model, stdin=table)[0]["loss"] == result.loss


@pytest.mark.parametrize(
    "job",
    [
        charrnn.sample,
        charrnn.predict,
        lambda model: charrnn.classify(model, ["a"]),
        lambda model: charrnn.translate(model, file=__file__, column="a", label_column="b"),
        lambda model: charrnn.fill(model, "a_b"),
        lambda model: charrnn.export(model, "x.onnx"),
        lambda model: charrnn.report(model, "x.html"),
        lambda model: charrnn.evaluate(model, dynamic=True),
        lambda model: charrnn.train(text="some text " * 50, init_from=model),
        lambda model: charrnn.score([model, "demo"], ["a\tb"]),
    ],
)
def test_other_jobs_reject_seq2seq_model(job, name_model):
    with pytest.raises(charrnn.CharrnnError, match=r"translate|of pairs"):
        job(name_model)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"pairs": [*PAIRS, ("a", "b" * 1001)]}, "1,001 characters"),
        ({"pairs": [("a", "b")]}, "too few pairs"),
        ({"pairs": ["ab"]}, r"\(source, target\)"),
        ({"pairs": PAIRS, "words": True}, "`words`"),
        ({"pairs": PAIRS, "init_from": "demo"}, "not a model of pairs"),
        ({"text": PAIRS_TSV, "source_column": "given"}, "go together"),
    ],
)
def test_training_error_names_cause(settings, cause):
    with pytest.raises(charrnn.CharrnnError, match=cause):
        charrnn.train(**settings)


def test_translate_rejects_language_model():
    assert "--source-column" in get_error_message("translate", "-m", "demo", stdin="a\n")
