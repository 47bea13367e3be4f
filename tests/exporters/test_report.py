import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, compute_reference_logits, compute_reference_losses, run_cli
from samples import LABELLED, NAMES, PROSE

import charrnn
from charrnn.exporters import report

MARKUP = '</script><img src=x onerror="document.title=1"><!-- $data 🙂 & "quoted"'


def parse_data(html):
    return json.loads(re.search('type="application/json">(.*?)</script>', html)[1])


def get_report_data(model, **options):
    return parse_data(charrnn.report(model, "page.html", **options).read_text("utf-8"))


def apply_head(model, outputs):
    return outputs @ model.weights["head.weight"].T + model.weights["head.bias"]


def test_traced_gates_satisfy_lstm_equations(trained):
    [layer] = report.trace_activations(trained(), [PROSE[:50]], [0])
    memory = layer["forget gate"][1:] * layer["memory"][:-1]
    memory += (layer["input gate"] * layer["candidate"])[1:]
    np.testing.assert_allclose(layer["memory"][1:], memory, atol=1e-5)
    np.testing.assert_allclose(
        layer["output"], layer["output gate"] * np.tanh(layer["memory"]), atol=1e-5
    )


def test_reset_model_is_traced_through_its_window(trained):
    model, text = trained(state="reset"), PROSE[:100]
    [layer] = report.trace_activations(model, [text], [0])
    ids, window = model.tokenizer.encode_prompt(text), model.config.window
    assert window < len(text)
    windows = (ids[max(0, end - window) : end] for end in range(2, len(ids) + 1))
    expected = [compute_reference_logits(model, window_ids)[-1] for window_ids in windows]
    np.testing.assert_allclose(apply_head(model, layer["output"]), expected, atol=1e-4)


def test_each_item_is_scored_under_its_most_probable_label(trained):
    model, label_ids = trained(**LABELLED), {"bakoov\n": 3, "miraini\n": 2, "dotiis\n": 1}
    data = get_report_data(model, text="bakoov\nmiraini\ndotiis")
    assert "".join(data["tokens"]) == "".join(label_ids)
    assert [x["label"] for x in data["sequences"]] == ["Russian", "Italian", "Greek"]
    losses = np.hstack([compute_reference_losses(model, *pair) for pair in label_ids.items()])
    np.testing.assert_allclose(data["bits"], losses / np.log(2), atol=0.01)
    [layer] = report.trace_activations(model, [*label_ids], [*label_ids.values()])
    expected = compute_reference_logits(model, model.tokenizer.encode_prompt("dotiis"), 1)
    # The end-of-item token is also the start token, and is read from the initial state.
    actual = apply_head(model, layer["output"][-7:])
    np.testing.assert_allclose(actual, np.roll(expected, -1, 0), atol=1e-4)


def test_multiline_items_are_split_at_model_separator(trained):
    model = trained(text=NAMES.replace("o\n", "o\n\n"), separator=r"\n\n")
    sequences = get_report_data(model, text="ba\nko\n\nmi")["sequences"]
    assert [sequence["length"] for sequence in sequences] == [6, 3]


@pytest.mark.parametrize("source", ["demo", ROOT / "tests/fixtures/format-1"])
def test_stored_curve_is_in_bits_with_minimum_at_best_step(source):
    results = charrnn.load(source).results
    curve = get_report_data(source, text="a")["curves"]["valid"]
    expected = [results.best_step, pytest.approx(results.valid_loss / np.log(2), abs=1e-4)]
    assert len(curve) > 1 and min(curve, key=lambda point: point[1]) == expected


def test_values_are_readable_by_keyboard_and_pointer_on_phone(trained, page):
    model = trained(**LABELLED)
    bits = get_report_data(model, text="bakoov\nmiraini")["bits"]
    page.goto(Path("page.html").resolve().as_uri())
    page.focus("#surprise")
    for _ in range(3):
        page.keyboard.press("ArrowRight")
    assert page.inner_text("#surprise-readout") == f"“k”: {bits[2]:.2f} bits"
    page.locator("#surprise span").nth(7).click()
    assert page.inner_text("#surprise-readout") == f"“m”: {bits[7]:.2f} bits"
    assert page.locator("#surprise-scale").is_visible()
    assert min(x.bounding_box()["height"] for x in page.locator("#curves text").all()) >= 12
    assert page.locator("circle.best").count() == 1
    page.locator("summary").press("Enter")
    step, *_, loss = page.locator("#losses tr", has_text="(kept)").inner_text().split()
    assert step == str(model.results.best_step) and loss in page.inner_text("#figures")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_vertical_arrow_keys_keep_column_and_stop_at_short_line(trained, page):
    page.goto(
        charrnn.report(trained(), "page.html", text="abcde\nfghij\nk\nlmn").resolve().as_uri()
    )
    page.locator("#surprise span").nth(3).click()
    selected_tokens = []
    for direction in ("Up", "Down", "Up", "Down", "Down", "Down", "Down", "Up"):
        page.keyboard.press(f"Arrow{direction}")
        selected_tokens.append(page.text_content("#surprise .selected"))
    assert "".join(selected_tokens) == "didi\nmm\n"


def test_controls_are_large_enough_to_tap(trained, page):
    page.goto(charrnn.report([trained()] * 2, "page.html", text=PROSE[:200]).resolve().as_uri())
    controls = page.locator("button, select, input, summary").all()
    assert min(control.bounding_box()["height"] for control in controls) >= 44


def test_each_unit_is_suggested_once():
    text = "anna\nbob\ncaroline\n" * 5
    values = np.array([[index - text.rfind("\n", 0, index + 1)] for index in range(len(text))])
    assert len([*report.find_correlated_units([{"output": values}], text)]) == 1


def test_unit_that_tracks_quotes_is_found():
    text = 'He said "come here" and then "go away" to me. ' * 5
    values = np.random.default_rng(0).normal(size=(len(text), 9))
    values[:, 6] = -(np.cumsum([character == '"' for character in text]) % 2)
    best = next(report.find_correlated_units([{"output": values}], text))
    assert (best["feature"], best["unit"]) == ("Inside quotes", 6)
    assert best["correlation"] == pytest.approx(-1)


def test_page_is_self_contained_and_bits_match_reference(trained):
    run_cli("report", "-m", trained().path, "-o", "page.html", "--text", MARKUP)
    html = Path("page.html").read_text("utf-8")
    assert "<img" not in html and "://" not in html
    data = parse_data(html)
    assert "".join(data["tokens"]) == MARKUP
    expected = compute_reference_losses(trained(), MARKUP) / np.log(2)
    np.testing.assert_allclose(data["bits"], expected, atol=0.01)


@pytest.mark.parametrize(("limit", "tolerance", "decimals"), [(10**9, 0.01, 2), (0, 0.056, 1)])
def test_page_shows_activations_at_their_precision(
    limit, tolerance, decimals, trained, page, monkeypatch
):
    def get_values():
        page.wait_for_selector("#activations[aria-busy=false]")
        titles = page.locator("#activations span").evaluate_all("all => all.map((x) => x.title)")
        assert {len(title.partition(".")[2]) for title in titles} == {decimals}
        return tuple(map(float, titles))

    monkeypatch.setattr(report, "MAX_PRECISE_ACTIVATIONS", limit)
    text = MARKUP + PROSE[:600]
    page.goto(charrnn.report(trained(), "page.html", text=text).resolve().as_uri())
    suggested_values = set()
    for button in page.get_by_role("button").all():
        button.click()
        suggested_values.add(get_values())
    assert len(suggested_values) > 1
    page.select_option("#signal", "forget gate")
    gates = report.trace_activations(trained(), [text], [0])[0]["forget gate"]
    for field_value, unit in (("3", 3), ("9999", 31)):
        page.fill("#unit", field_value)
        np.testing.assert_allclose(get_values(), gates[:, unit], atol=tolerance)
    assert page.text_content("#surprise") == text and not page.locator("img").count()


def test_default_text_is_exactly_a_sample_and_not_the_corpus(trained):
    model = trained(steps=2)
    run_cli("report", "-m", model.path, "-o", "page.html")
    html = Path("page.html").read_text("utf-8")
    assert "own writing" in html and "old king" not in html
    data, expected = (
        parse_data(html),
        charrnn.sample(model, length=2000, temperature=0.8, rng_seed=8),
    )
    assert "".join(data["tokens"]) == expected and len(data["bits"]) == 2000


@pytest.mark.parametrize("can_end", [True, False])
def test_item_end_is_shown_only_if_it_was_sampled(can_end, trained):
    model = trained(lines=True)
    bias = model.weights["head.bias"].copy()
    bias[model.tokenizer.end] -= 0 if can_end else 50
    model = replace(model, weights=model.weights | {"head.bias": bias})
    data = get_report_data(model)
    text = "".join(data["tokens"])
    assert text.count("\n") == (len(data["sequences"]) if can_end else 0) and "…" not in text
    losses = np.hstack(
        [compute_reference_losses(model, item) for item in text.splitlines(keepends=True)]
    )
    np.testing.assert_allclose(data["bits"], losses / np.log(2), atol=0.01)


def test_word_report_has_one_value_per_token(trained):
    data = get_report_data(trained(words=True, ngrams="2,3,5"))
    assert len(data["tokens"]) == len(data["bits"]) == data["sequences"][0]["length"] >= 400


def test_several_runs_are_overlaid_and_each_has_its_details(trained, page):
    models = [trained(), trained(cell="gru", hidden="12,8", steps=20)]
    run_cli("report", "-m", models[0].path, "-m", models[1].path, "-o", "page.html", "--text", "A")
    html = Path("page.html").read_text("utf-8")
    assert html == charrnn.report(models, "api.html", text="A").read_text("utf-8")
    assert str(models[0].path.parents[2]) not in html  # both runs are named "run"
    page.goto(Path("page.html").resolve().as_uri())
    columns = zip(*(x.split("\t") for x in get_table_rows(page)), strict=True)
    table = {name: values for name, *values in columns}
    assert (table["cell"], table["hidden"]) == (["lstm", "gru"], ["32", "12,8"])
    assert table["Bits"] == [f"{x.results.valid_loss / np.log(2):.3f}" for x in models]
    assert "window" not in table and page.locator("#incomparable").is_hidden()

    # One linear map takes the (step, loss) of both runs to their points on the page.
    curves = page.locator("#overlay polyline.valid").all()
    points = [x.get_attribute("points").split() for x in curves]
    losses = [x.results.valid_curve[-len(shown) :] for x, shown in zip(models, points, strict=True)]
    pixels = np.array([point.split(",") for shown in points for point in shown], float)
    for axis, sign in enumerate((1, -1)):
        correlation = np.corrcoef(pixels[:, axis], np.vstack(losses)[:, axis])[0, 1]
        assert len(pixels) > 2 and correlation == pytest.approx(sign, abs=1e-5)
    assert len({curve.evaluate("(x) => getComputedStyle(x).stroke") for curve in curves}) == 2

    for index in (1, 0):
        page.get_by_role("radio").nth(index).check()
        page.wait_for_selector("#activations[aria-busy=false]")
        assert page.inner_text("#summary").startswith(models[index].config.cell.upper())
        assert page.locator("#layer option").count() == len(models[index].config.hidden)
        [bits] = compute_reference_losses(models[index], "A") / np.log(2)
        title = page.locator("#surprise span").get_attribute("title")
        assert float(title.split()[0]) == pytest.approx(bits, abs=0.01)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def get_table_rows(page):
    script = "(rows) => rows.map((row) => Array.from(row.cells, (x) => x.textContent).join('\\t'))"
    return page.locator("#runs tr").evaluate_all(script)


def test_comparison_flags_different_validation_texts_and_escapes_settings(trained, page):
    model = trained(lines=True)
    model = replace(model, settings=model.settings | {"mask": [MARKUP]})
    sources = [model, ROOT / "tests/fixtures/format-1"]
    page.goto(charrnn.report(sources, "page.html", text="a").resolve().as_uri())
    assert page.locator("#incomparable").is_visible()
    assert MARKUP in get_table_rows(page)[1] and not page.locator("img").count()
    with pytest.raises(charrnn.SettingError, match="`model`: expected at least one"):
        charrnn.report([], "page.html")
