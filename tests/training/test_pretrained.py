"""Fine-tuning: which runs start from a packaged model, and which settings they accept."""

import inspect
import json.decoder
import re
import shutil
import signal
from pathlib import Path

import pytest
from harness import has_same_weights
from samples import NAMES, PAIRS

import charrnn
from charrnn.checkpoint import run_directory
from charrnn.config import Config
from charrnn.io.records import Records
from charrnn.io.sources import Reader
from charrnn.training import events, pretrained

ENGLISH = "".join(Reader().read(["python-docs"]))[:4000].replace("z", "s").replace("Z", "S")
GERMAN = (
    "Am frühen Morgen fuhr der Zug durch das schmale Tal, und niemand sprach ein Wort darüber.\n"
    "Später kaufte sie Brot, Käse und zwei Äpfel, weil der Weg über die Berge noch weit war.\n"
    "Wer hätte gedacht, dass schon im Oktober so viel Schnee auf den Dächern liegen würde?\n"
)
OTHER_LANGUAGES = {
    "French": "Le train traversait la vallée de bon matin, et personne ne disait un mot. Plus tard,"
    " elle acheta du pain et deux pommes, parce que la route était encore longue.",
    "Spanish": "El tren cruzaba el valle por la mañana, y nadie decía una palabra. Más tarde, ella"
    " compró pan y dos manzanas, porque el camino era todavía muy largo.",
    "Portuguese": "O comboio atravessava o vale de manhã, e ninguém dizia uma palavra. Mais tarde,"
    " ela comprou pão e duas maçãs, porque o caminho era ainda muito longo.",
    "Italian": "Il treno attraversava la valle di mattina, e nessuno diceva una parola. Più tardi"
    " ella comprò del pane e due mele, perché la strada era ancora lunga.",
    "Polish": "Pociąg jechał rano przez dolinę i nikt nie mówił ani słowa. Później kupiła chleb i"
    " dwa jabłka, ponieważ droga była jeszcze bardzo długa.",
    "Russian": "Утром поезд шёл через долину, и никто не говорил ни слова. Потом она купила хлеба и"
    " два яблока, потому что дорога была ещё очень длинная.",
    "Dutch": "De trein reed 's ochtends door het dal, en niemand zei een woord. Later kocht zij"
    " brood en twee appels, omdat de weg over de bergen nog heel lang was.",
    "Czech": "Vlak jel ráno údolím a nikdo neřekl ani slovo. Později koupila chléb a dvě jablka,"
    " protože cesta přes hory byla ještě velmi dlouhá.",
    "Ukrainian": "Уранці потяг їхав долиною, і ніхто не казав ані слова. Згодом вона купила хліба"
    " і двоє яблук, бо шлях через гори був іще дуже довгий.",
}
UNKNOWN_LANGUAGES = ("Dutch", "Czech", "Ukrainian")
QUICK = {"steps": 2, "batch_size": 4, "useful_steps": 10, "device": "cpu"}


@pytest.fixture(scope="module")
def fine_tuned(tmp_path_factory):
    out = tmp_path_factory.mktemp("fine_tuned") / "run"
    return charrnn.load(charrnn.train(text=ENGLISH, out=out, **QUICK).model)


@pytest.fixture(scope="module")
def german(tmp_path_factory):
    """Has no umlauts, so that suppressed characters do not keep its samples German."""
    text = (GERMAN + GERMAN.replace("der", "ein")).translate(str.maketrans("äöüÄ", "aouA"))
    out = tmp_path_factory.mktemp("german") / "run"
    return charrnn.load(charrnn.train(text=text, out=out, **QUICK).model)


@pytest.mark.parametrize(
    ("settings", "expected_base"),
    [
        ({"items": ENGLISH.split(". ")}, "demo"),
        ({"text": ENGLISH, "init_from": "none"}, None),
        ({"text": ENGLISH, "cell": "lstm", "layers": 1, "window": 10, "words": False}, "demo"),
        ({"text": ENGLISH, "max_size": "2MB"}, None),
        ({"text": GERMAN * 20, "keep_repeats": True}, "multilingual"),
        ({"text": GERMAN, "max_size": "2MB"}, None),
        ({"text": inspect.getsource(json.decoder.py_scanstring)}, None),
        ({"text": NAMES, "lines": True}, None),
        ({"text": "\n".join(sorted({*ENGLISH.split()}))}, None),
    ],
    ids=[
        "sentences",
        "none",
        "cell",
        "size",
        "German",
        "German size",
        "code",
        "names",
        "a list of words",
    ],
)
def test_auto_selects_base_only_for_prose_with_matching_settings(settings, expected_base, caplog):
    caplog.set_level("INFO")
    assert charrnn.info(charrnn.train(**settings, **QUICK).model)["base"] == expected_base
    notices = re.findall("starting from (demo|multilingual)", caplog.text)
    assert notices == ([expected_base] if expected_base else [])
    assert ("starting from scratch" in caplog.text) == ("max_size" in settings)


@pytest.mark.parametrize("language", OTHER_LANGUAGES)
def test_auto_selects_multilingual_only_for_its_languages(language):
    records = pretrained.PeekableRecords([Records([OTHER_LANGUAGES[language]])])
    model = pretrained.select_model({}, Config(), False, records, pretrained.PeekableRecords(()))
    assert (model and model.name) == (None if language in UNKNOWN_LANGUAGES else "multilingual")


def test_english_run_does_not_load_multilingual(monkeypatch):
    monkeypatch.setitem(run_directory.PACKAGED_MODELS, "multilingual", Path("missing"))
    assert charrnn.info(charrnn.train(text=ENGLISH, **QUICK).model)["base"] == "demo"


def count_german_samples(model, **options):
    samples = charrnn.samples(model, count=20, length=120, rng_seed=0, **options)
    pattern = r"(?i)\b(und|der|die|das|den|sie|ich|nicht|eine?n?|sich|zu|mit|war)\b"
    return sum(bool(re.search(pattern, sample)) for sample in samples)


def test_unseeded_samples_are_in_the_language_of_the_corpus(german):
    assert count_german_samples("multilingual") < 10
    assert count_german_samples(german) >= 19
    assert count_german_samples(german, temperature=0.8) >= 19


@pytest.mark.parametrize("is_packaged", [True, False])
def test_explicit_base_also_keeps_the_language(is_packaged, german):
    init_from = "multilingual" if is_packaged else german
    text = GERMAN + GERMAN.replace("Zug", "Wagen")
    model = charrnn.train(text=text, init_from=init_from, valid_fraction=0, **QUICK).model
    assert charrnn.info(model)["base"] == ("multilingual" if is_packaged else "run")
    assert count_german_samples(model) >= 19


def test_multilingual_breaks_lines_only_after_punctuation():
    samples = charrnn.samples("multilingual", count=12, length=250, rng_seed=0, particles=1)
    assert any("\n" in sample for sample in samples)
    assert not re.findall(r"[\w,]\n", " ".join(samples))


@pytest.mark.parametrize(
    ("settings", "expected_notices"),
    [
        ({}, ["misspelt words"]),
        ({"text": OTHER_LANGUAGES["Dutch"]}, ["too short"]),
        ({"text": GERMAN * 20}, []),
        ({"text": NAMES, "lines": True}, []),
        ({"init_from": "none"}, []),
        ({"words": True}, []),
    ],
    ids=["Dutch", "one line", "German", "names", "none", "words"],
)
def test_small_text_without_base_has_one_notice(settings, expected_notices, caplog):
    caplog.set_level("INFO")
    text = (OTHER_LANGUAGES["Dutch"] + "\n") * 20
    charrnn.train(**{"text": text} | settings, keep_repeats=True, **QUICK)
    assert re.findall("misspelt words|too short", caplog.text) == expected_notices


@pytest.mark.parametrize(
    "setting",
    [{"cell": "gru"}, {"hidden": 8}, {"layers": 3}, {"context": 0}, {"words": True}, {"mask": "x"}],
    ids=str,
)
def test_setting_that_differs_from_demo_is_named_in_notice(setting, caplog):
    caplog.set_level("INFO")
    assert charrnn.info(charrnn.train(text=ENGLISH, **setting, **QUICK).model)["base"] is None
    [notice] = [message for message in caplog.messages if "starting from scratch" in message]
    assert f"`{next(iter(setting))}`" in notice


@pytest.mark.parametrize(
    "setting", [{"layers": 3}, {"hidden": 9}, {"ngrams": "2"}, {"words": True}], ids=str
)
def test_init_from_refuses_setting_that_it_cannot_apply(setting, trained):
    with pytest.raises(charrnn.SettingError, match=f"keeps the model's `{next(iter(setting))}`"):
        charrnn.train(text=ENGLISH, init_from=trained(), **setting, **QUICK)


def test_init_from_accepts_equivalent_architecture(trained):
    base_model = trained(hidden="8,8", steps=1)
    result = charrnn.train(text=ENGLISH, init_from=base_model, hidden=8, layers=2, **QUICK)
    assert charrnn.load(result.model).config.hidden == (8, 8)


@pytest.mark.parametrize("is_automatic", [True, False])
def test_fine_tuning_accepts_its_recorded_settings(is_automatic, trained):
    init_from = "auto" if is_automatic else trained(forget_bias=1.0, steps=1)
    first = charrnn.train(text=ENGLISH, init_from=init_from, out="first", **QUICK)
    recorded = charrnn.load(first.model).settings
    settings = recorded | {"corpus": None, "init_from": init_from, "device": "cpu"}
    second = charrnn.train(text=ENGLISH, out="second", **settings)
    assert charrnn.info(second.model)["base"] == charrnn.info(first.model)["base"] is not None
    assert has_same_weights("first", "second")


def test_fine_tuning_on_pairs_accepts_its_recorded_settings():
    base_model = charrnn.train(pairs=PAIRS[:60], steps=1, hidden=8).model
    first = charrnn.train(pairs=PAIRS[60:120], init_from=base_model, out="first", steps=2)
    settings = charrnn.load(first.model).settings | {"corpus": None, "init_from": base_model}
    charrnn.train(pairs=PAIRS[60:120], out="second", **settings)
    assert has_same_weights("first", "second")


def test_character_absent_from_corpus_is_scored_but_suppressed(fine_tuned):
    assert charrnn.info(fine_tuned)["base"] == "demo"
    assert charrnn.evaluate(fine_tuned, text="a lazy zebra").unknown == 0
    samples = charrnn.samples(fine_tuned, "a cra", 50, length=40, temperature=3, rng_seed=0)
    assert set("".join(samples)) <= set(ENGLISH)
    assert "z" not in charrnn.sample(fine_tuned, "zzzzzzzz", length=3, best=True)


def test_known_words_come_from_fine_tuning_corpus(fine_tuned):
    samples = charrnn.sample(fine_tuned, length=300, known_words=True, rng_seed=0)
    words = [x for x in samples.split()[:-1] if x.isalpha()]
    assert words and all(word.lower() in ENGLISH.lower() for word in words)


def test_resume_needs_no_packaged_file_and_ignores_run_named_demo(monkeypatch, trained):
    def interrupt(event):
        if isinstance(event, events.Validated):
            signal.raise_signal(signal.SIGINT)

    shutil.copytree(trained().path.parent, "checkpoints/demo")
    settings = QUICK | {"text": ENGLISH, "valid_every": 1}
    uninterrupted = charrnn.train(out="uninterrupted", **settings)
    assert uninterrupted.parameters == run_directory.load_packaged("demo").parameters
    with pytest.raises(KeyboardInterrupt):
        charrnn.train(out="parts", on_event=interrupt, **settings)
    with pytest.raises(charrnn.SettingError, match="started from demo"):
        charrnn.train(out="parts", resume=True, init_from="none")
    monkeypatch.setitem(run_directory.PACKAGED_MODELS, "demo", Path("missing"))
    charrnn.train(out="parts", resume=True, device="cpu")
    assert has_same_weights("uninterrupted", "parts")


def test_language_prompt_omits_words_that_base_does_not_predict():
    text = " ".join([OTHER_LANGUAGES["French"]] * 4) + " zorblat" * 5
    assert text.count("zorblat") > text.count(" que ") > 1
    path = charrnn.train(text=text, steps=1, keep_repeats=True, valid_fraction=0).model
    corpus = charrnn.load(path).corpus
    assert corpus.base == "multilingual" and "que" in corpus.text_format.prefix.split()
    assert b"zorblat" not in path.read_bytes()
