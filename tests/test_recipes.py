"""Runs each section of docs/recipes.md as written, and checks its output."""

import contextlib
import functools
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, compute_reference_logits, compute_reference_losses, run_cli
from samples import NAMES, PROSE, SURNAMES, SURNAMES_CSV

import charrnn

VERSES = (ROOT / "tests/fixtures/verses/verses.txt").read_text("utf-8")
INTERPRETERS = {
    "sh": ["bash", "-eo", "pipefail", "-c"],
    "js": ["node", "--input-type=module", "-e"],
}
CHECKS = {}


def parse_recipes(page):
    """Maps each heading to its steps, as (language, code). A shell command is one step."""
    recipes = {}
    for section in re.split("^## ", page, flags=re.M)[1:]:
        heading = section.partition("\n")[0]
        for language, code in re.findall(r"```(sh|python|js)\n(.*?)```", section, re.S):
            # JavaScript is a recipe of its own, since it is skipped without Node.
            steps = recipes.setdefault(f"{heading} (js)" if language == "js" else heading, [])
            if language == "sh":
                commands = re.findall(r".*<<'END'(?s:.*?)\nEND\n|.+", code)
                steps += [(language, command) for command in commands]
            else:
                steps.append((language, code))
    return recipes


RECIPES = parse_recipes((ROOT / "docs/recipes.md").read_text("utf-8"))
# The step that writes each `-o` path
PRODUCERS = {
    path: (language, code)
    for steps in RECIPES.values()
    for language, code in steps
    for path in re.findall(r" -o (\S+)", code)
}


def run_code(language, code):
    """Returns stdout. Only pipelines, redirections and JavaScript need a subprocess."""
    if language == "python":
        with contextlib.redirect_stdout(io.StringIO()) as stdout:
            exec(code, {})
        return stdout.getvalue()
    if language == "sh" and re.fullmatch("charrnn [^|<>$]*", code):
        return run_cli(*shlex.split(code, comments=True)[1:]).stdout
    result = subprocess.run([*INTERPRETERS[language], code], capture_output=True, encoding="utf-8")
    assert result.returncode == 0, code + result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="session")
def recipe_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recipes")
    texts = {"book.txt": PROSE, "names.txt": NAMES, "surnames.csv": SURNAMES_CSV}
    for name, text in (texts | {"verses.txt": VERSES}).items():
        (directory / name).write_text(text, encoding="utf-8")
    return directory


@pytest.fixture(scope="session")
def run_step():
    """Runs a step once per session, after the steps that write the paths that it names."""

    @functools.cache
    def run(step):
        for path, producer in PRODUCERS.items():
            if producer != step and path in step[1]:
                run(producer)
        return run_code(*step)

    return run


@pytest.mark.parametrize("heading", RECIPES)
def test_recipe_output(heading, recipe_directory, run_step, monkeypatch):
    if heading.endswith("(js)") and not shutil.which("node"):
        pytest.skip("needs Node")
    monkeypatch.chdir(recipe_directory)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    CHECKS[heading](*map(run_step, RECIPES[heading]))


def register_check(heading):
    """The decorated function receives the stdout of each step of the recipe."""
    return lambda check: CHECKS.setdefault(heading, check)


def split_rows(output):
    return [line.split("\t") for line in output.splitlines()]


def check_sentence_count(text, expected):
    """A full stop may also end an abbreviation, so `expected` is a lower bound."""
    assert re.search(r"[.!?]\W*$", text) and len(re.findall("[.!?]+", text)) >= expected


@register_check("Write more like a few pages of your own")
def check_fine_tuning(model_path, sentences, continuation):
    assert model_path == "runs/mine/model.safetensors\n"
    assert charrnn.info("runs/mine")["base"] == "demo" and set(sentences) <= set(PROSE)
    check_sentence_count(sentences, 3)
    assert len(continuation) == 301


@register_check("Invent names")
def check_names(_model_path, output):
    names = output.split()
    assert len(set(names) - set(NAMES.split())) == len(names) == 20
    assert all(name.startswith("ma") for name in names)


@register_check("Invent brand names with a given ending")
def check_constrained_names(sampled, likeliest):
    assert re.fullmatch(r"(\w{3,6}ia\n){10}", sampled)
    assert re.fullmatch(r"(z\w*a\n){5}", likeliest) and len(set(likeliest.split())) == 5


@register_check("Learn a column of a table, and classify with it")
def check_labels(_model_path, sampled, top_1, top_2, evaluation):
    assert len(sampled.split()) == 5
    for output, field_count in ((top_1, 3), (top_2, 5)):
        rows = split_rows(output)
        assert [(row[-1], row[0]) for row in rows] == SURNAMES[:5]
        assert all(len(row) == field_count and float(row[1]) > 0.8 for row in rows)
    assert [row[2] for row in split_rows(top_2)] == [""] * 5  # below the threshold
    assert float(re.search(r"label_accuracy +([\d.]+)%", evaluation)[1]) > 95


@register_check("Write poems")
def check_poems(_model_path, output):
    poems = [poem.strip() for poem in output.split("---\n")]
    assert len(poems) == 2 and all(poems)
    assert not set(poems) & {poem.strip() for poem in VERSES.split("\n\n")}


@register_check("Write a lipogram, or a post in whole sentences")
def check_lipogram(lipogram, post):
    assert len(lipogram) == 201 and "e" not in lipogram.lower()
    assert len(post) <= 281
    check_sentence_count(post, 2)


@register_check("Complete what someone types")
def check_completion(candidates, completions):
    model = charrnn.load("demo")
    # "once upon a t" follows a newline, and token 0 is the unknown symbol.
    ids = [model.tokenizer.characters.index(character) + 1 for character in "\nonce upon a t"]
    top_ids = compute_reference_logits(model, ids)[-1].argsort()[::-1][:3]
    expected = [model.tokenizer.characters[token_id - 1] for token_id in top_ids]
    assert [json.loads(character) for _, character in split_rows(candidates)] == expected
    texts = completions.split("---\n")
    assert len(set(texts)) == 3
    assert all(re.fullmatch("once upon a t[a-z]* \n", text) for text in texts)


@register_check("Find the least likely lines of a file")
def check_least_likely_lines(output):
    rows = split_rows(output)
    scores = sorted(line.bpc for line in charrnn.score("demo", PROSE.splitlines()))
    assert [float(bpc) for bpc, _ in rows] == pytest.approx(scores[:-6:-1], abs=1e-3)
    assert {text for _, text in rows} <= set(PROSE.splitlines())


@register_check("Watch a log for odd lines")
def check_log_outliers(*outputs):
    assert [text for _, text in split_rows(outputs[-1])] == [
        "2030-06-17 23:59:01 id=beef root logged in"
    ]


@register_check("Filter a JSON Lines data set")
def check_json_filter(*outputs):
    inlier, outlier = json.loads(Path("clean.jsonl").read_text()), json.loads(outputs[-1])
    assert (inlier["id"], inlier["user"]) == ("001", {"name": "marina"})
    assert (outlier["id"], outlier["user"]) == ("002", {"name": "x7#qq@@z"})
    assert inlier["percentile"] < 99 <= outlier["percentile"] and inlier["bpc"] < outlier["bpc"]


@register_check("Keep one pipe open for a bot")
def check_open_pipe(output):
    assert re.fullmatch(r"Odd: '[a-z]*1[a-z]*'\nOdd: .*\n", output)


@register_check("Tell two authors or languages apart")
def check_authors(_model_path, output):
    assert [row[0] for row in split_rows(output)] == ["verses", "book"]


@register_check("Turn one string into another")
def check_translation(_table, _model_path, evaluation, *_):
    assert float(re.search(r"exact +([\d.]+)%", evaluation)[1]) > 90
    assert Path("answers.txt").read_text() == "1976-07-04\n2031-11-21\n"


@register_check("Mix corpora")
def check_mixed_corpora(_model_path, verses, book):
    for sample, own, other in ((verses, VERSES, PROSE), (book, PROSE, VERSES)):
        own_words, other_words = set(own.split()), set(other.split())
        assert sum((word in own_words) - (word in other_words) for word in sample.split()) > 5


@register_check("Compare LSTM, GRU and RNN fairly")
def check_cell_comparison(*outputs):
    header, *rows = map(str.split, outputs[-2].splitlines())
    assert header[header.index("accuracy") + 1 :] == ["hidden"]
    assert [(row[1], row[-1]) for row in rows] == [("lstm", "64"), ("gru", "76"), ("rnn", "140")]
    parameter_counts = [int(row[2].replace(",", "")) for row in rows]
    assert max(parameter_counts) < 1.1 * min(parameter_counts)
    assert Path("cells.html").read_text("utf-8").count('class="run"') == 3


@register_check("Sweep hyperparameters")
def check_sweep(output):
    losses = {f"{run}\n": charrnn.info(run)["valid_loss"] for run in Path("sweep").iterdir()}
    assert len(set(losses.values())) == 4 and output == min(losses, key=losses.get)
    assert Path("sweep.html").read_text("utf-8").count('class="run"') == 4


@register_check("Use the torch module and its hidden states")
def check_torch_module(output):
    shape, loss, text = output.removesuffix("\n").split("\n", 2)
    model, prompt = charrnn.load("demo"), "Once upon a time"
    assert shape == f"torch.Size([1, {model.config.hidden[-1]}])"
    assert float(loss) == pytest.approx(compute_reference_losses(model, prompt).mean(), abs=1e-4)
    assert text == prompt + charrnn.sample(model, prompt, length=20, top_k=1, allow_loops=True)


@register_check("Use it from Python")
def check_python_api(training_output, classification_output):
    *_, bpc, first_score, second_score = training_output.splitlines()
    assert training_output.index(f"\n{bpc}\n") == 200 and float(bpc) < 1.5
    assert re.fullmatch(r"[\d.]+ one line [\d.]+ and another", f"{first_score} {second_score}")
    assert re.fullmatch(r"\['Italian', None, 'Russian'\]\n[\d.]+\n", classification_output)


@register_check("Classify with scikit-learn")
def check_estimator(output):
    label, *probs = map(float, re.findall(r"\d[\d.e-]*", output))
    assert label == 2 and probs[1] > 0.5 and sum(probs) == pytest.approx(1)


@register_check("Put a model in a page or a bot")
def check_exports(page_path, module_path):
    assert (page_path, module_path) == ("demo.html\n", "surnames.mjs\n")
    assert "<script" in Path("demo.html").read_text("utf-8")


@register_check("Put a model in a page or a bot (js)")
def check_javascript_module(output):
    [candidate] = charrnn.predict("runs/surnames", "ma", top=1)
    [score] = charrnn.score("runs/surnames", ["maria"])
    figures = dict(re.findall(r"(\w+): '?([\w.]+)", output))
    assert figures["character"] == candidate.character
    assert float(figures["probability"]) == pytest.approx(candidate.probability, abs=0.02)
    assert float(figures["bits"]) == pytest.approx(score.bits, rel=0.02)


@register_check("Run a model with ONNX")
def check_onnx(model_path, text):
    assert model_path == "demo.onnx\n" and len(text) == 300
    # Uniformly random characters cost over 8 bits each.
    assert charrnn.evaluate("demo", text=text).bpc < 4
