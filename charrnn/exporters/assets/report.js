const runs = Array.from(document.querySelectorAll("script.run"), (element) => JSON.parse(element.textContent));
const MAX_BITS = 8; // the cost with the strongest colour

const clamp = (value, low, high) => Math.max(low, Math.min(value, high));
const formatInteger = (number) => number.toLocaleString("en");
/** Maps a value in [-1, 1] to a CSS colour. */
const getColor = (value) => `rgb(from var(${value < 0 ? "--negative" : "--positive"}) r g b / ${0.8 * Math.min(1, Math.abs(value))})`;
/** Steps of the golden angle keep any number of hues apart. */
const getRunHue = (index) => 255 + 137.5 * index;
const getRunStyle = (index) => `color: light-dark(oklch(.56 .16 ${getRunHue(index)}), oklch(.78 .16 ${getRunHue(index)}))`;

function appendRow(table, cells, tag = "td") {
  const row = appendElement(table, "tr");
  for (const cell of cells) appendElement(row, tag, cell);
  return row;
}

/** Returns the index of the span above (`direction` -1) or below (1) `spans[start]`. */
function findInAdjacentLine(spans, start, direction) {
  const origin = spans[start].getBoundingClientRect();
  const index = spans[direction > 0 ? "findIndex" : "findLastIndex"]((span) => {
    const { top, left } = span.getBoundingClientRect();
    const isPastColumn = direction * (left - origin.left) > -1 || (direction > 0 && span.matches(".newline"));
    return direction * (top - origin.top) > origin.height / 2 && isPastColumn;
  });
  return index < 0 ? start : index;
}

/**
 * Renders the tokens into the element `id`, and returns a function that colours them by value.
 * The pointer, a tap or the arrow keys select a token, whose value is shown above the text.
 */
function createHeatmap(id, { tokens, sequences, hasItems }) {
  const container = ui[id], readout = ui[`${id}-readout`], legend = ui[`${id}-legend`], spans = [];
  let selected = -1, itemWidth = 12;
  for (const { length, label } of sequences) {
    const parent = hasItems ? appendElement(container, "div", "", { class: "item", ...(label && { "data-label": label }) }) : container;
    for (const token of tokens.slice(spans.length, spans.length + length)) {
      spans.push(appendElement(parent, "span", token, token === "\n" ? { class: "newline" } : {}));
    }
    itemWidth = Math.max(itemWidth, parent.textContent.length + (label ?? "").length);
  }
  container.classList.toggle("grid", hasItems);
  container.style.setProperty("--column-width", `${itemWidth + 2}ch`);

  function selectToken(index) {
    spans[selected]?.classList.remove("selected");
    spans[index]?.classList.add("selected");
    selected = index;
    const name = WHITESPACE_NAMES[tokens[index]] ?? `“${tokens[index]}”`;
    readout.textContent = index < 0 ? "Values: tap, point or use arrow keys." : `${name}: ${spans[index].title}`;
  }
  container.onpointerover = container.onclick = ({ target }) => {
    if (spans.includes(target)) selectToken(spans.indexOf(target));
  };
  container.onkeydown = (event) => {
    const offset = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -1, ArrowDown: 1, Home: -Infinity, End: Infinity }[event.key];
    if (!offset || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const isVertical = selected >= 0 && ["ArrowUp", "ArrowDown"].includes(event.key);
    selectToken(isVertical ? findInAdjacentLine(spans, selected, offset) : clamp(selected + offset, 0, spans.length - 1));
    spans[selected].scrollIntoView({ block: "nearest" });
  };

  return (values, low, high, formatValue) => {
    spans.forEach((span, index) => {
      span.style.backgroundColor = getColor(values[index] / high);
      span.title = formatValue(values[index]);
    });
    const style = `background: linear-gradient(90deg, ${(low < 0 ? [-1, 0, 1] : [0, 1]).map(getColor)})`;
    legend.textContent = formatValue(low);
    appendElement(legend, "i", "", { id: `${id}-scale`, class: "scale", style }).after(formatValue(high));
    selectToken(selected);
  };
}

async function decompress(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Int8Array(await new Response(stream).arrayBuffer());
}

function showActivations(run) {
  const { layer, signal, unit, activations } = ui, drawHeatmap = createHeatmap("activations", run), tokenCount = run.tokens.length;
  run.layers.forEach((_, index) => appendElement(layer, "option", index + 1, { value: index }));
  for (const name of Object.keys(run.layers[0])) appendElement(signal, "option", name);

  async function update() {
    const quantized = run.layers[layer.value][signal.value];
    activations.ariaBusy = !quantized.levels;
    if (!quantized.levels) {
      quantized.levels = await decompress(quantized.bytes);
      return update(); // the selection may have changed during the await
    }
    unit.max = quantized.scales.length - 1;
    const unitIndex = clamp(Math.trunc(unit.value), 0, unit.max);
    if (unit.value !== "") unit.value = unitIndex;
    const levels = quantized.levels.subarray(unitIndex * tokenCount, (unitIndex + 1) * tokenCount);
    const values = Array.from(levels, (level) => level * quantized.scales[unitIndex]);
    const isGate = signal.value.endsWith("gate"), high = isGate ? 1 : Math.max(0.1, ...values.map(Math.abs));
    drawHeatmap(values, isGate ? 0 : -high, high, (value) => value.toFixed(run.activationDecimals));
    for (const button of buttons) button.ariaPressed = button.value === [layer.value, signal.value, unitIndex].join();
  }

  function selectUnit(location) {
    [layer.value, signal.value, unit.value] = location;
    update();
  }

  const buttons = run.suggestions.map(({ feature, correlation, ...suggestion }) => {
    const location = [suggestion.layer, suggestion.signal, suggestion.unit];
    const button = appendElement(ui.suggestions, "button", feature, { value: location });
    appendElement(button, "small", `r ${correlation.toFixed(2)}`);
    return Object.assign(button, { onclick: () => selectUnit(location) });
  });
  // After Back, the browser restores the controls without an input event.
  layer.oninput = signal.oninput = unit.oninput = window.onpageshow = update;
  const button = buttons.find((_, index) => Math.abs(run.suggestions[index].correlation) >= 0.6) ?? buttons[0];
  selectUnit(button?.value.split(",") ?? [0, "output", 0]);
}

/** Returns at most `count` + 1 round numbers in [low, high]. */
function computeTicks(low, high, count) {
  const minStep = (high - low) / count, power = 10 ** Math.floor(Math.log10(minStep));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= minStep), first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => +((first + index) * step).toPrecision(12));
}

/** Coordinates are percentages, so the chart fits any width without scaling its labels. */
function drawCurves(svg, shownRuns) {
  const isOverlay = shownRuns.length > 1, lastStep = Math.max(...shownRuns.map((run) => run.lastStep));
  // The high losses of a run's first steps are omitted, because they would flatten the rest.
  const trimmedCurves = shownRuns.map(({ curves, bestStep, lastStep }) => {
    const firstStep = Math.min(bestStep || Infinity, lastStep / (isOverlay ? 8 : 40));
    const trimCurve = (curve) => curve.filter(([step]) => step >= firstStep || step === bestStep);
    return { train: trimCurve(curves.train), valid: trimCurve(curves.valid) };
  });
  const losses = trimmedCurves.flatMap(({ train, valid }) => [...train, ...valid]).map(([, loss]) => loss);
  if (!losses.length) return;
  const low = Math.min(...losses) - 0.03, high = Math.max(...losses) + 0.03;
  const toX = (step) => `${(100 * step) / lastStep}%`, toY = (loss) => `${(100 * (high - loss)) / (high - low)}%`;
  const drawShape = (tag, attributes, text) => appendElement(svg, tag, text, attributes);
  for (const loss of computeTicks(low, high, 9)) {
    drawShape("line", { x2: "100%", y1: toY(loss), y2: toY(loss) });
    drawShape("text", { x: -26, y: toY(loss), dy: 4 }, loss.toFixed(2));
  }
  for (const step of computeTicks(0, lastStep, 5).filter(Number.isInteger)) {
    drawShape("text", { x: toX(step), y: "100%", dy: 20 }, formatInteger(step));
  }
  drawShape("text", { x: -26, y: -14 }, "bits");
  drawShape("text", { x: "50%", y: "100%", dy: 38 }, "step");
  const plot = drawShape("svg", { viewBox: `0 ${-high} ${lastStep} ${high - low}`, preserveAspectRatio: "none" });
  trimmedCurves.forEach((curves, index) => {
    const { bestStep } = shownRuns[index], style = isOverlay ? getRunStyle(index) : "";
    for (const [name, curve] of Object.entries(curves)) {
      appendElement(plot, "polyline", "", { class: name, points: curve.map(([step, loss]) => [step, -loss]).join(" "), style });
    }
    for (const [step, loss] of curves.valid) {
      drawShape("circle", { class: "valid", cx: toX(step), cy: toY(loss), r: 2.5, style });
      if (step === bestStep) drawShape("circle", { class: "best", cx: toX(step), cy: toY(loss), r: 7, style });
    }
    if (isOverlay) return;
    drawShape("line", { class: "best", x1: toX(bestStep), x2: toX(bestStep), y1: -8, y2: "100%" });
    drawShape("text", { x: toX(bestStep), y: -14, dx: bestStep < lastStep / 10 ? 12 : 0 }, "kept");
  });
}

function showCurves(run) {
  const { train, valid } = run.curves, validLosses = new Map(valid);
  // The training curve has more points, so the table lists only the validation steps if there are any.
  for (const [step] of valid.length ? valid : train) {
    const losses = [train.findLast(([trainStep]) => trainStep <= step)?.[1], validLosses.get(step)];
    appendRow(ui.losses, [formatInteger(step) + (step === run.bestStep ? " (kept)" : ""), ...losses.map((x) => x?.toFixed(3))]);
  }
  drawCurves(ui.curves, [run]);
}

function appendCards(parent, entries, titleTag, contentTag) {
  for (const [title, content] of Object.entries(entries)) {
    const card = appendElement(parent, "div", "", { class: "card" });
    appendElement(card, titleTag, title);
    appendElement(card, contentTag, content.replace(/^\n+/, ""));
  }
}

function showDetails(run) {
  ui.details.replaceChildren(ui.detailsTemplate.content.cloneNode(true));
  for (const element of document.querySelectorAll("[data-field]")) element.textContent = run[element.dataset.field].toLocaleString("en");
  appendCards(ui.figures, run.figures, "dt", "dd");
  showActivations(run);
  createHeatmap("surprise", run)(run.bits, 0, MAX_BITS, (bits) => `${bits.toFixed(2)} bits`);
  showCurves(run);
  appendCards(ui.samples, run.samples, "h3", "pre");
}

function showComparison() {
  ui.comparison.hidden = false;
  ui.incomparable.hidden = runs.every((run) => run.isComparable);
  appendRow(ui.runs, ["Run", "Bits", "Weights", "Time", ...Object.keys(runs[0].settings)], "th");
  runs.forEach((run, index) => {
    const figures = ["Bits a character", "Weights", "Training time"].map((name) => run.figures[name]);
    const row = appendRow(ui.runs, ["", ...figures, ...Object.values(run.settings)]);
    const label = appendElement(row.firstChild, "label", "", { class: "row", style: getRunStyle(index) });
    const radio = appendElement(label, "input", "", { type: "radio", name: "run", autocomplete: "off" });
    Object.assign(radio, { checked: index === 0, onchange: () => showDetails(run) }).after(run.name);
  });
  drawCurves(ui.overlay, runs);
}

document.title = `${runs.map((run) => run.name).join(", ")}: charrnn report`;
if (runs.length > 1) showComparison();
showDetails(runs[0]);
