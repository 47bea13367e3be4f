"""Compares the module in Node, and the page in Chromium, with the Python implementation."""

import json
import random
import subprocess
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import onnxruntime
import pytest
from harness import ROOT, compute_reference_logits, has_loop, run_cli
from node_harness import evaluate_in_node, needs_node
from samples import CELLS, LABELLED, NAMES, PROSE, WITH_TABLE

import charrnn

LARGE_ALPHABET_TEXT = "".join(map(chr, range(0x1F600, 0x1F650))) + PROSE
LONG_PROMPT = (PROSE * 2)[:20_000]
MULTILINE_ITEMS = {"text": NAMES.replace("o\n", "o\n\n"), "separator": r"\n\n"}
MARKUP = "</script><img src=x onerror=alert(1)> $style `${x}` \u2028"
# Each reading exceeds a time slice, so the page runs one network step per slice on any machine.
FAST_CLOCK = "let now = 0; performance.now = () => (now += 100)"


def capture_error(call):
    return f"(() => {{ try {{ model.{call} }} catch (error) {{ return error.message }} }})()"


def predict_in_python(model, prompt, **options):
    return {x.character: x.probability for x in charrnn.predict(model, prompt, **options)}


def to_probabilities(candidates):
    return {x["character"]: x["probability"] for x in candidates}


@needs_node
@pytest.mark.parametrize(
    "settings",
    [
        *({"cell": cell, "hidden": "13,9", "steps": 40, **WITH_TABLE} for cell in CELLS),
        {"state": "reset"},
        {"context": 3000},
        {"text": LARGE_ALPHABET_TEXT, "steps": 40, **WITH_TABLE},
        {"lines": True},
        MULTILINE_ITEMS,
        {"words": True, **WITH_TABLE},
        LABELLED,
    ],
    ids=lambda settings: "-".join(settings),
)
def test_module_matches_python(settings, trained):
    model, text = trained(**settings), "The zebra, René 😀 sees"
    prompt, label = "ba" if model.tokenizer.has_items else "A dog", None
    if model.labels:
        prompt, label = "ki", "Greek"
    greedy_options = {"seed": prompt, "length": 300, "temperature": 0, "label": label}
    candidates, score, greedy_sample = evaluate_in_node(
        model,
        f"model.predict({json.dumps(prompt)})",
        f"model.score({json.dumps(text)})",
        f"model.sample({json.dumps(greedy_options)})",
    )
    expected = predict_in_python(model, prompt, top=0)
    assert to_probabilities(candidates) == pytest.approx(expected, abs=1e-4)
    assert candidates[0]["character"] == next(iter(expected))
    [expected] = charrnn.score(model, text)
    assert score == pytest.approx({"bits": expected.bits, "bpc": expected.bpc}, 1e-4)
    assert greedy_sample == charrnn.sample(model, prompt, length=300, temperature=0, label=label)


@needs_node
@pytest.mark.parametrize("has_webassembly", [True, False])
def test_matrix_kernel_matches_numpy(has_webassembly):
    rng = np.random.default_rng(0)
    shapes = [
        (1, 1, 1),
        (8, 4, 8),
        (9, 17, 9),
        (3, 4099, 2),
        *rng.integers(1, 40, (12, 3)).tolist(),
    ]
    cases = [
        [
            rng.normal(size=shape).astype(np.float32)
            for shape in [(rows, width), rows, (count, width)]
        ]
        for rows, width, count in shapes
    ]
    inputs = json.dumps(
        [[matrix.ravel().tolist(), bias.tolist(), x.tolist()] for matrix, bias, x in cases]
    )
    script = f"""
        if (!{has_webassembly:d}) delete globalThis.WebAssembly;
        console.log(JSON.stringify({inputs}.map(([matrix, bias, vectors]) => {{
          const linear = new Linear(matrix, bias), isCompiled = !(linear.heap.byteLength % 65536);
          return [isCompiled, linear.apply(vectors).map((output) => [...output])];
        }})));"""
    runtime = (ROOT / "charrnn/exporters/assets/model.js").read_text("utf-8")
    output = subprocess.check_output(["node", "-"], input=runtime + script, encoding="utf-8")
    for (matrix, bias, vectors), (is_compiled, actual) in zip(
        cases, json.loads(output), strict=True
    ):
        assert is_compiled == has_webassembly
        np.testing.assert_allclose(actual, vectors @ matrix.T + bias, atol=1e-3)


@needs_node
@pytest.mark.parametrize(
    "settings", [{}, {"context": 3000}, {"words": True, **WITH_TABLE}], ids=str
)
def test_loop_guard_matches_python(settings, trained):
    model, options = trained(**settings), "seed: 'A dog', length: 600, temperature: 0"
    guarded, unguarded = evaluate_in_node(
        model, f"model.sample({{{options}}})", f"model.sample({{{options}, allowLoops: true}})"
    )
    assert guarded == charrnn.sample(model, "A dog", length=600, temperature=0)
    assert unguarded == charrnn.sample(model, "A dog", length=600, temperature=0, allow_loops=True)
    assert has_loop(unguarded) and not has_loop(guarded)


@needs_node
@pytest.mark.parametrize("seed", ["", "Anna"])
def test_language_prefix_precedes_every_seed(seed):
    multilingual, prefix = charrnn.load("multilingual"), "der die und nicht sich.\n"
    text_format = msgspec.structs.replace(multilingual.corpus.text_format, prefix=prefix)
    corpus = msgspec.structs.replace(multilingual.corpus, text_format=text_format)
    model, options = replace(multilingual, corpus=corpus), {"length": 60, "temperature": 0}
    expected = charrnn.sample(multilingual, prefix + seed, **options)
    assert expected != charrnn.sample(multilingual, seed, **options)
    assert charrnn.sample(model, seed, **options) == expected
    assert evaluate_in_node(model, f"model.sample({json.dumps(options | {'seed': seed})})") == [
        expected
    ]


@needs_node
def test_samples_follow_label_prior_and_rng_seed_is_reproducible(trained):
    names, sampled, streamed = evaluate_in_node(
        trained(**LABELLED),
        "Array.from({length: 1500}, (_, rngSeed) => model.sample({rngSeed, temperature: 1}))",
        "model.sample({rngSeed: 7})",
        "[...model.stream({rngSeed: 7})].join('')",
    )
    assert sampled == streamed
    assert np.mean([name.endswith("ov") for name in names]) == pytest.approx(0.3, abs=0.05)


@needs_node
def test_label_is_sampled_from_posterior(trained):
    """The prior favours Italian, whose names never end in "ov"."""
    model, prompt = trained(**LABELLED), "bakoo"
    samples, greedy_samples = evaluate_in_node(
        model,
        *(
            f"Array.from({{length: 600}}, (_, rngSeed) => model.sample({{seed: '{prompt}',"
            f" rngSeed, temperature: {temperature}}}))"
            for temperature in (1, 0)
        ),
    )
    best = charrnn.predict(model, prompt)[0]
    assert best.character == "v" and best.probability > 0.8
    assert np.mean([x[:1] == "v" for x in samples]) == pytest.approx(best.probability, abs=0.05)
    assert set(greedy_samples) == {charrnn.sample(model, prompt, temperature=0)}


@needs_node
def test_exports_never_sample_suppressed_tokens(trained):
    model = trained()
    model = replace(model, corpus=msgspec.structs.replace(model.corpus, unwritten="e "))
    [text] = evaluate_in_node(model, "model.sample({length: 300, temperature: 1, rngSeed: 0})")
    assert len(text) == 300 and not {*"e "} & {*text}
    session = onnxruntime.InferenceSession(charrnn.export(model, "model.onnx"))
    state = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
    [logits], _ = session.run(
        None, {"symbol": model.tokenizer.encode("h").astype(int), "state": state}
    )
    assert (logits[model.tokenizer.encode("e ")] < logits.max() - 100).all()


@needs_node
def test_invalid_options_throw(trained):
    expected_messages = {
        "sample({novel: true})": "no option novel",
        "stream({topK: 3})": "no option topK",
        "predict('a', {top: 1})": "no option top",
        "score('a', {lable: 'b'})": "no option lable",
        "sample('ba')": 'options is "ba"; expected an object',
        "sample({seed: 'a\\nb'})": "span lines",
        "stream({length: -1})": "length is -1",
        "stream({label: 'x'})": "no label x",
        "stream({particles: 0})": "particles is 0; expected an integer from 1 to 256",
        "stream({particles: 257})": "particles is 257",
        "stream({particles: 1.5})": "particles is 1.5",
        "stream({particles: 2, temperature: 0})": "expected 1 with a temperature of 0",
        "stream({stop: ''})": 'stop is ""; expected a non-empty string',
        "stream({stop: ['a', 1]})": 'stop is ["a",1]',
        "stream({minLength: -1})": "minLength is -1",
        "stream({minLength: 6, length: 5})": "minLength is 6; expected at most length (5)",
    }
    messages = evaluate_in_node(trained(lines=True), *map(capture_error, expected_messages))
    for message, expected in zip(messages, expected_messages.values(), strict=True):
        assert expected in message
    [message] = evaluate_in_node(trained(), capture_error("stream({minLength: 1})"))
    assert "writes running text" in message


@needs_node
@pytest.mark.parametrize(
    "settings", [{}, {"lines": True}, MULTILINE_ITEMS], ids=["text", "lines", "multiline"]
)
def test_scores_match_python_for_any_whitespace(settings, trained):
    model, rng = trained(**settings), random.Random(0)
    parts = ["ba", "ko", "e\u0301", "\r\n", *" \t\r\n\x85\x1c\x1f\xa0\u2028\ufeff\u3000\u180e"]
    texts = ["", "ba\r\n", *("".join(rng.choices(parts, k=rng.randint(1, 6))) for _ in range(300))]
    [scores] = evaluate_in_node(model, f"{json.dumps(texts)}.map((text) => model.score(text))")
    for text, actual, row in zip(texts, scores, charrnn.score(model, texts), strict=True):
        if np.isnan(row.bits):
            assert actual == {"bits": None, "bpc": None}, repr(text)
        else:
            assert actual == pytest.approx({"bits": row.bits, "bpc": row.bpc}, 1e-4), repr(text)


@needs_node
def test_prediction_is_independent_of_cached_prefixes(trained):
    """The prompts grow, shrink and change label, so that every kind of cache entry is used."""
    model, text = trained(**LABELLED), NAMES.replace("\n", "")
    calls = [(text[:length], None) for length in (200, 201, 190, 190, 3, 0)]
    calls += [("ba", "Greek"), ("ba", None)]
    calls += [(text[:length], "Greek") for length in (3000, 3001, 2990, 3400)]
    results = evaluate_in_node(
        model, *(f"model.predict('{prompt}', {json.dumps({'label': x})})" for prompt, x in calls)
    )
    for (prompt, label), candidates in zip(calls, results, strict=True):
        expected, actual = (
            predict_in_python(model, prompt, label=label),
            to_probabilities(candidates),
        )
        assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-3)


@needs_node
@pytest.mark.parametrize(
    "settings",
    [{"context": 3000}, {"cell": "gru", "hidden": "13,9", "steps": 40, **WITH_TABLE}],
    ids=str,
)
def test_long_prompt_runs_only_its_suffix_through_the_layers(settings, trained):
    model, prompt = trained(**settings), LONG_PROMPT
    step_count, next_step_count, candidates = evaluate_in_node(
        model,
        f"[...engine.prefill({json.dumps(prompt[:-1])})].length",
        f"[...engine.prefill({json.dumps(prompt)})].length",
        f"model.predict({json.dumps(prompt)})",
    )
    assert 1024 <= step_count < 2 * 1024 and next_step_count == 1
    expected = predict_in_python(model, prompt, top=0)
    assert to_probabilities(candidates) == pytest.approx(expected, abs=1e-4)


@needs_node
def test_long_prompt_is_read_in_full_if_the_state_depends_on_its_start(trained):
    model, prompt = trained(), PROSE[:3000]
    weights = {name: weight.copy() for name, weight in model.weights.items()}
    weights["ahead.0.bias"].reshape(4, -1)[:2] = [[-9], [12]]  # the input and forget gates
    model = replace(model, weights=weights)
    [candidates] = evaluate_in_node(model, f"model.predict({json.dumps(prompt)})")
    probs = np.exp(compute_reference_logits(model, model.tokenizer.encode_prompt(prompt))[-1])
    expected = dict(zip(model.tokenizer.symbols[1:], probs[1:] / probs.sum(), strict=True))
    assert to_probabilities(candidates) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["demo.js", "demo.html"])
def test_export_size_is_close_to_model_size(name):
    run_cli("export", "-m", "demo", "-o", name)
    assert Path(name).stat().st_size < 1.4 * charrnn.load("demo").path.stat().st_size


@pytest.mark.parametrize("name", ["large.mjs", "large.html"])
def test_model_above_string_length_limit_is_rejected(name, trained):
    weights = trained().weights | {"ngrams.values": np.broadcast_to(np.int8(0), 400_000_000)}
    with pytest.raises(charrnn.CharrnnError, match=r"401 MB .* at most 400 MB"):
        charrnn.export(replace(trained(), weights=weights), name)
    assert not [*Path().iterdir()]


def open_page(page, model):
    page.goto(charrnn.export(model, "page.html").absolute().as_uri())


def paste_prompt(page, text):
    """`page.fill` inserts line by line, which is slow for a long text."""
    page.evaluate("(text) => navigator.clipboard.writeText(text)", text)
    page.press("#prompt", "ControlOrMeta+v")


def write_samples(page):
    page.click("#write")
    page.get_by_text("Done.").wait_for()
    return page.text_content("#output")


def get_candidates(page):
    """Maps each candidate button's name to the probability that its bar shows."""
    page.wait_for_selector("#candidates[aria-busy=false]", state="attached")
    entries = page.locator("#candidates button").evaluate_all(
        "(buttons) => buttons.map((x) => [x.firstChild.data,"
        " parseFloat(x.style.getPropertyValue('--probability')) / 100])"
    )
    return dict(entries)


def get_expected_candidates(model, prompt, **options):
    probs = predict_in_python(model, prompt, top=6, **options)
    return pytest.approx({key or "end": prob for key, prob in probs.items()}, abs=1e-3)


def test_list_page_submits_on_enter_and_shows_predictions(page, trained):
    model = trained(**LABELLED)
    open_page(page, model)
    page.keyboard.press("Tab")
    page.keyboard.type("ba")
    page.keyboard.press("Enter")
    page.get_by_text("Done.").wait_for()
    names = page.text_content("#output").splitlines()
    assert page.input_value("#prompt") == "ba" and len(names) == 12
    assert all(name.startswith("ba") for name in names)
    long_prompt = "bakoov" + "ba" * 100
    page.fill("#prompt", long_prompt)
    assert get_candidates(page) == get_expected_candidates(model, long_prompt)
    assert not page.text_content("#notice")
    page.fill("#prompt", "bQ\u00a0")
    assert "never seen “Q”, “U+00A0”" in page.text_content("#notice")
    page.fill("#prompt", "ba\nko")
    assert "cannot span lines" in page.text_content("#notice") and not get_candidates(page)


def test_greedy_list_page_shows_one_item_and_length_counts_new_characters(page, trained):
    model = trained(lines=True)
    open_page(page, model)
    completion = charrnn.sample(model, "bako", temperature=0)
    page.fill("#prompt", "bako")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max new characters").fill(str(max(1, len(completion))))
    assert write_samples(page) == f"bako{completion}\n"


def test_multiline_items_are_separated_by_blank_lines(page, trained):
    page.add_init_script(
        "let state = 1; Math.random = () => (state = state * 48271 % 65537) / 65537"
    )
    open_page(page, trained(**MULTILINE_ITEMS))
    page.get_by_label("Temperature").fill("1")
    output = write_samples(page)
    items = page.inner_html("#output").split("<b></b>")[1:]  # each starts with the empty prompt
    assert len(items) == 12 and all(item.endswith("\n\n") for item in items)
    assert {"\n" in item.strip() for item in items} == {False, True}
    page.click("#copy")
    page.get_by_text("Copied.").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == output


def test_enter_inserts_newline_if_items_are_multiline(page, trained):
    open_page(page, trained(**MULTILINE_ITEMS))
    page.tap("#prompt")
    page.keyboard.type("ba\nk")
    assert page.input_value("#prompt") == "ba\nk" and not page.text_content("#status")
    assert page.get_attribute("#prompt", "enterkeyhint") is None
    page.keyboard.press("Control+Enter")
    page.get_by_text("Done.").wait_for()
    assert page.text_content("#output").startswith("ba\nk")


def test_page_starts_at_defaults_and_can_return_to_them(page, trained):
    page.add_init_script(
        "globalThis.state = 1; Math.random = () => (state = state * 75 % 65537) / 65537"
    )
    open_page(page, trained())

    def assert_controls(temperature, placeholder):
        assert page.text_content("#temperatureValue") == temperature
        assert page.get_attribute("#length", "placeholder") == placeholder

    assert_controls("auto", "To the end of a sentence")
    default_sample = write_samples(page)
    assert len(default_sample) >= 500 and default_sample.endswith((".", '?"'))
    page.get_by_label("Temperature").fill("0")
    assert_controls("0.00", "500")
    assert write_samples(page) == charrnn.sample(trained(), temperature=0)
    page.fill("#length", "30")
    page.get_by_role("checkbox", name="Auto").check()
    assert_controls("auto", "To the end of a sentence")
    assert len(write_samples(page)) == 30
    page.fill("#length", "")
    page.evaluate("state = 1")
    assert write_samples(page) == default_sample


def test_page_updates_after_browser_restores_fields(page, trained):
    model = trained(**LABELLED)
    open_page(page, model)
    page.fill("#prompt", "bako")
    page.select_option("#label", "Greek")
    page.fill("#temperature", "0.3")
    page.goto("about:blank")
    page.go_back()
    assert page.input_value("#temperature") == "0.3"
    assert page.text_content("#temperatureValue") == "0.30"
    assert get_candidates(page) == get_expected_candidates(model, "bako", label="Greek")


@pytest.mark.parametrize(
    ("field", "value"), [("#length", "1"), ("#prompt", "ba" * 5000)], ids=["rejection", "prefill"]
)
def test_stop_interrupts_slow_task_and_copy_is_disabled_without_text(field, value, page, trained):
    page.add_init_script(FAST_CLOCK)
    open_page(page, trained(**LABELLED))
    page.fill(field, value)
    page.click("#write")
    assert page.inner_text("#status") == "Writing…" and page.is_disabled("#copy")
    page.click("#stop")
    assert page.inner_text("#status") == "Stopped." and page.is_disabled("#copy")


def test_prefill_shows_progress_and_disables_stale_candidates(page, trained):
    page.add_init_script(FAST_CLOCK)
    open_page(page, trained(**LABELLED))
    assert get_candidates(page) and page.is_hidden("#progress")
    page.fill("#prompt", "ba" * 5000)
    page.wait_for_selector("#progress:visible")
    progress = page.get_attribute("#progress", "value")
    page.wait_for_selector(f"#progress:not([value='{progress}'])")
    assert float(progress) < float(page.get_attribute("#progress", "value")) < 1
    assert page.locator("#candidates button:disabled").count() == 6
    page.fill("#prompt", "b")
    assert get_candidates(page) and page.is_hidden("#progress")


def test_new_text_is_visible_after_long_prompt(page, trained):
    open_page(page, trained())
    paste_prompt(page, LONG_PROMPT)
    page.fill("#length", "100")
    assert len(write_samples(page)) == 20_100
    text_box = page.locator("#output").evaluate(
        "(output) => { const range = new Range(); range.selectNode(output.lastChild);"
        " return range.getBoundingClientRect().toJSON() }"
    )
    box = page.locator("#outputBox").bounding_box()
    assert 0 <= box["y"] <= text_box["top"] < text_box["bottom"] <= box["y"] + box["height"] <= 640


@pytest.mark.parametrize("action", ["click", "tap", "press"])
def test_candidate_is_inserted_like_typed_text(action, page, trained):
    open_page(page, trained())
    prompt = PROSE[:600] + "\nThe old k"
    page.fill("#prompt", prompt)
    page.locator("#prompt").press("Control+Home")
    character = next(iter(get_candidates(page)))
    button = page.locator("#candidates button").first
    button.press("Enter") if action == "press" else getattr(button, action)()
    assert page.input_value("#prompt") == prompt + character
    assert get_candidates(page)
    assert page.evaluate("document.activeElement.localName") == (
        "textarea" if action == "click" else "button"
    )
    hidden_height = "(x) => x.scrollHeight - x.scrollTop - x.clientHeight"
    assert page.locator("#prompt").evaluate(hidden_height) <= 1
    page.keyboard.press("ControlOrMeta+z")
    assert page.input_value("#prompt") == prompt
    assert next(iter(get_candidates(page))) == character


def test_word_page_shows_only_valid_first_tokens(page, trained):
    text = "a cat, a dog.\n" * 300 + "a cat sat.\n" * 100 + "a dog   ran.\n" * 99
    open_page(page, trained(text, words=True))
    page.fill("#prompt", "a cat")
    assert next(iter(get_candidates(page))) == ","
    page.fill("#prompt", "a cat ")
    candidates = get_candidates(page)
    assert "," not in candidates and candidates["sat"] > 0.8
    page.get_by_role("button", name="sat").click()
    assert page.input_value("#prompt") == "a cat sat"
    page.fill("#prompt", "a dog")
    assert "3 spaces" in get_candidates(page)


def test_page_writes_stops_and_copies_by_keyboard(page):
    open_page(page, "demo")
    prompt = "the will to pow"
    page.keyboard.press("Tab")
    page.keyboard.type(prompt)
    assert next(iter(get_candidates(page))) == charrnn.predict("demo", prompt)[0].character
    assert page.is_disabled("#copy")
    page.fill("#length", "1000000")
    page.keyboard.press("Enter")
    page.locator("#output").filter(has_text=prompt).wait_for()
    page.locator("#copy").press("Enter")
    page.get_by_text("Copied.").wait_for()
    assert page.evaluate("navigator.clipboard.readText()").startswith(prompt)
    assert page.inner_text("#status") == "Writing…"
    page.keyboard.press("Escape")
    assert page.inner_text("#status") == "Stopped."
    page.locator("#copy").press("Enter")
    assert page.evaluate("navigator.clipboard.readText()") == page.text_content("#output")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    light_background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light_background


def test_page_escapes_markup_from_model(page):
    items, labels = [MARKUP + "x", "plain"] * 60, [MARKUP + "y", "b"] * 60
    result = charrnn.train(items=items, labels=labels, steps=100, hidden=24, out="<i>run")
    open_page(page, result.model)
    page.select_option("#label", index=1)
    page.fill("#temperature", "0")
    assert write_samples(page) == MARKUP + "x\n"
    assert page.text_content("h1") == "<i>run" and not page.locator("img, i").count()
