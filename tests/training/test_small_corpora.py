"""The quality of default runs on a short list or a few lines, and of fine-tuning on them."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, read_stored_split, run_cli
from samples import NAMES, PROSE
from training_helpers import generate_surnames

import charrnn

NEW_TITLES = [
    f"{subject} Act of 2031"
    for subject in (
        *("Lighthouse Repair", "Rural Bicycle Path", "Beekeeper Relief", "Night Sky Protection"),
        *("Canal Boat Safety", "Orchard Frost Insurance", "Village Library", "Public Piano"),
        *("Quiet Harbor", "Winter Road Salt"),
    )
]
NEW_LINES = [
    "We juggled purple zucchini on the ferry.",
    "The vicar juggled a trombone on the ferry.",
    "My aunt juggled purple zucchini at dawn.",
]


def read_license_words():
    words = sorted(set(re.findall("[a-z]{2,}", (ROOT / "LICENSE").read_text().lower())))
    random.Random(0).shuffle(words)
    return words


def measure_bits(model, items):
    return charrnn.evaluate(model, text="\n".join(items)).bpc


@pytest.fixture(scope="module")
def title_model(tmp_path_factory):
    rng, words = random.Random(0), read_license_words()
    endings = ["Act", "Reform Act", "Bill", "Act of 1998", "Act of 2004", "Resolution"]
    titles = [f"{' '.join(rng.sample(words, 2)).title()} {rng.choice(endings)}" for _ in range(900)]
    directory = tmp_path_factory.mktemp("titles") / "run"
    return charrnn.train(items=titles, out=directory, init_from="none", hidden=64, epochs=3).model


def test_short_list_beats_trigram_model_by_default(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from small import DISCOUNTS, compute_trigram_bits

    surnames = generate_surnames(600)
    names, unseen = surnames[:60], surnames[60:]
    baseline = min(compute_trigram_bits(names, unseen, discount) for discount in DISCOUNTS)
    assert measure_bits(charrnn.train(items=names).model, unseen) <= baseline


def test_short_list_is_not_memorised_under_any_budget():
    words = read_license_words()
    names, unseen = words[:50], words[50:]
    default = charrnn.train(items=names)
    assert np.isin(charrnn.samples(default.model, count=300, rng_seed=0), names).mean() < 0.15
    assert charrnn.evaluate(default.model).loss == pytest.approx(default.valid_loss, abs=1e-4)
    assert not set(read_stored_split(default, "valid").split()) & set(
        read_stored_split(default, "train").split()
    )
    longer = charrnn.train(items=names, steps=400)
    assert longer.steps == 400
    assert measure_bits(longer.model, unseen) < measure_bits(default.model, unseen) + 0.02 / np.log(
        2
    )


@pytest.mark.parametrize("budget", [{}, {"steps": 100}])
def test_fine_tuning_learns_what_all_new_lines_share(budget, title_model):
    model = charrnn.train(items=NEW_TITLES, init_from=title_model, **budget).model
    samples = charrnn.samples(model, count=100, rng_seed=0, temperature=0.8)
    assert sum(sample.endswith("Act of 2031") for sample in samples) >= 50


def test_fine_tuning_on_three_lines_does_not_erase_pretrained_model(trained):
    pretrained, old_lines = trained(ngrams="2,3,5", steps=200), PROSE.splitlines()[:40]
    model = charrnn.train(text="\n".join(NEW_LINES), init_from=pretrained).model
    assert measure_bits(model, NEW_LINES) < measure_bits(pretrained, NEW_LINES) - 1
    assert measure_bits(model, old_lines) < measure_bits(pretrained, old_lines) + 0.3


def test_short_list_from_demo_keeps_its_form():
    model = charrnn.train(Path(__file__).with_name("game_items.txt"), lines=True).model
    assert charrnn.info(model)["base"] == "demo"
    samples = charrnn.samples(model, count=300, length=150, rng_seed=0, temperature=0.8)
    statistic = re.compile(r"(Deals|Restores|Grants|Blocks) \+?\d")
    match_count = sum(bool(statistic.search(sample)) for sample in samples)
    assert match_count >= len(samples) / 3


def test_result_names_kept_step_and_reason(trained):
    def train(*options):
        return run_cli("train", "list.txt", "--steps", 30, *options).stderr

    Path("list.txt").write_text(NAMES)
    assert "Kept step 30, the last." in train("--hidden", 8)
    pretrained = trained(lines=True).path
    options = ["--init-from", pretrained, "--lr", 0.3, "--optimizer", "adamw"]
    Path("list.txt").write_text("\n".join(generate_surnames(40)))
    Path("valid.txt").write_text(NAMES[:1000])
    output = train(*options, "--valid", "valid.txt")
    assert re.search(r"Kept step 0 of 30\. That is \S+ unchanged", output)
    assert "To keep the last step, replace --valid with --valid-fraction 0." in output
    train(*options, "--valid-fraction", 0, "-o", "last")
    assert charrnn.load("last").results.best_step == 30
