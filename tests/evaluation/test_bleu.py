import math
from pathlib import Path

import pytest
from harness import get_error_message, run_json
from samples import NAMES, PROSE

import charrnn
from charrnn.checkpoint.run_directory import find_corpus
from charrnn.evaluation import bleu


def test_bleu_of_short_lines_uses_effective_order():
    lines = ["New York", "San Jose", "hello there you"]
    assert charrnn.bleu(lines, [lines]).bleu == pytest.approx(1)
    result = charrnn.bleu(["New York", "San Jose"], [["New York", "San Diego"]])
    assert result.bleu == pytest.approx(math.sqrt(3 / 4 * 1 / 2))


def test_bleu_of_files_matches_manual_count():
    Path("candidates").write_text("the cat sat on a mat\n")
    Path("first").write_text("the cat sat on the old mat\n")
    Path("second").write_text("over there is a mat with a cat\n")
    arguments = ["evaluate", "--references", "first", "--candidates"]
    [result] = run_json(*arguments, "candidates", "--references", "second")
    precisions, penalty = [6 / 6, 4 / 5, 2 / 4, 1 / 3], math.exp(1 - 7 / 6)
    assert result["precisions"] == pytest.approx(precisions)
    assert result["brevity_penalty"] == pytest.approx(penalty)
    assert result["bleu"] == pytest.approx(penalty * math.prod(precisions) ** 0.25)
    assert "match" in get_error_message(*arguments, "-", stdin="a\nb\n")


def test_unspaced_text_is_tokenized_by_character():
    result = bleu.compute_corpus_bleu(["今天天气很好啊 OK"], [["今天天气很好吗 OK"]])
    assert result.precisions[0] == pytest.approx(8 / 9) and "tok:char" in result.signature


def test_unlisted_tokenizer_is_rejected(monkeypatch):
    monkeypatch.delattr(bleu, "BLEU")  # sacreBLEU would download this tokeniser's model
    with pytest.raises(charrnn.SettingError, match="`tokenize` is 'flores200'"):
        bleu.compute_corpus_bleu(["a"], [["a"]], "flores200")


def test_metrics_detect_copying_and_looping(trained):
    small_corpus = "".join(name + "\n" for name in NAMES.split()[::40])
    settings = dict.fromkeys(("dropout", "weight_decay", "embedding_decay", "label_smoothing"), 0)
    model = trained(small_corpus, lines=True, steps=300, valid_fraction=0, hidden="64", **settings)
    [overfitted] = run_json("evaluate", "-m", model.path, "-", "--bleu", stdin=NAMES)
    [regularized] = run_json("evaluate", "-m", trained(lines=True).path, "--bleu")
    assert overfitted["copied"] > 0.9 and regularized["copied"] < 0.5
    [looping] = run_json("evaluate", "-m", trained("to and fro and " * 700).path, "--bleu")
    assert looping["copied"] > 0.9 and looping["distinct"] < 0.1 and 0 <= looping["bleu"] <= 1


def test_copied_fraction_counts_characters_in_long_matches(trained):
    samples = ["#" * 20 + PROSE[100:160] + "#" * 20, PROSE[200:249] + "#" * 51]
    assert bleu.measure_copied_spans(samples, find_corpus(trained())) == pytest.approx(60 / 200)
