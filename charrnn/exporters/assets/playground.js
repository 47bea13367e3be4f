const ITEM_COUNT = 12, CANDIDATE_COUNT = 6, MAX_UNKNOWN_SHOWN = 20, MAX_NODE_LENGTH = 1000, TIME_SLICE_MS = 15;
const hasSingleLineItems = engine.tokenizer.eosText === "\n";
const tasks = { predict: null, write: null }; // the running generators, in order of priority
let isSchedulerRunning = false;

const getLabel = () => model.labels[ui.label.selectedIndex - 1];
const formatError = ({ message }) => message[0].toUpperCase() + message.slice(1).replace(/\.?$/, ".");

/** Replaces the task `name`, and runs the tasks in time slices. `write` waits for `predict`, and reuses its prefill. */
async function startTask(name, generator) {
  tasks[name] = generator;
  if (isSchedulerRunning) return;
  isSchedulerRunning = true;
  await null; // lets the current event handler finish
  while (tasks.predict || tasks.write) {
    const activeName = tasks.predict ? "predict" : "write", deadline = performance.now() + TIME_SLICE_MS;
    let result;
    do result = tasks[activeName].next();
    while (!result.done && performance.now() < deadline);
    if (result.done) tasks[activeName] = null;
    ui.progress.hidden = typeof result.value !== "number";
    if (!ui.progress.hidden) ui.progress.value = result.value;
    if (!result.done) await new Promise((resolve) => setTimeout(resolve));
  }
  ui.progress.hidden = true;
  isSchedulerRunning = false;
}

/** Names the characters that would be invisible on a button, as in "2 spaces" or "U+00A0". */
function describeToken(text) {
  const runs = text.matchAll(/([\p{White_Space}\p{C}])\1*|[^\p{White_Space}\p{C}]+/gu);
  return Array.from(runs, ([run, invisible]) => {
    if (!invisible) return run;
    const name = WHITESPACE_NAMES[invisible] ?? `U+${invisible.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`;
    return run === invisible ? name : `${run.length} ${name}s`;
  }).join(" + ");
}

function describeUnknownTokens(prompt) {
  const unknown = engine.tokenizer.findUnknown(prompt);
  const names = unknown.slice(0, MAX_UNKNOWN_SHOWN).map((text) => `“${describeToken(text)}”`).join(", ");
  const suffix = unknown.length > MAX_UNKNOWN_SHOWN ? " and others" : "";
  return names && `The model has never seen ${names}${suffix}, and reads such ${tokenUnit} as unknown.`;
}

/** Returns the most probable of the tokens that a sample may start with. */
function* findCandidates(prompt) {
  const probs = yield* engine.predict(prompt, getLabel()), mask = engine.getFirstTokenMask(prompt);
  const total = probs[UNKNOWN_ID] + sum(probs.filter((_, token) => mask[token]));
  return probs
    .map((prob, token) => ({ token, prob: prob / total, text: engine.tokenizer.decodeToken(token, prompt) }))
    .filter(({ token, text }) => mask[token] && text)
    .sort((a, b) => b.prob - a.prob)
    .slice(0, CANDIDATE_COUNT);
}

function* showCandidates() {
  const prompt = normalizeText(ui.prompt.value), { eosId, vocabulary } = engine.config;
  let candidates = [];
  ui.candidates.ariaBusy = true;
  for (const button of ui.candidates.children) button.disabled = true; // they belong to the previous prompt
  try {
    ui.notice.textContent = describeUnknownTokens(prompt);
    candidates = yield* findCandidates(prompt);
  } catch (error) {
    ui.notice.textContent = formatError(error);
  }
  ui.candidates.replaceChildren();
  for (const { token, prob, text } of candidates) {
    // The slice drops the space that a word implies.
    const name = token === eosId ? "end" : describeToken(text.slice(-vocabulary[token].length));
    const button = appendElement(ui.candidates, "button", name);
    appendElement(button, "small", `${(100 * prob).toFixed(prob < 0.1 ? 1 : 0)}%`);
    Object.assign(button, { type: "button", disabled: token === eosId, onclick: (event) => typeText(text, event) });
    button.style.setProperty("--probability", `${100 * prob}%`);
  }
  ui.candidates.ariaBusy = false;
  if (document.activeElement === ui.candidates) (ui.candidates.querySelector("button:enabled") ?? ui.prompt).focus();
}

/** Appends `text` to the prompt. Only execCommand adds to the undo history, and it also fires the input event. */
function typeText(text, event) {
  ui.prompt.focus();
  ui.prompt.setSelectionRange(ui.prompt.textLength, ui.prompt.textLength);
  document.execCommand("insertText", false, text);
  ui.prompt.scrollTop = ui.prompt.scrollHeight;
  // A keyboard user stays among the candidates, and a tap does not open the virtual keyboard.
  if (event.pointerType !== "mouse") ui.candidates.focus();
}

function setWriting(isWriting, status) {
  if (!isWriting && document.activeElement === ui.stop) ui.write.focus();
  ui.stop.disabled = !isWriting;
  ui.output.ariaBusy = isWriting;
  ui.status.textContent = status;
}

function appendOutput(text) {
  // appendData copies the node's text, so a long output is split across nodes.
  const node = ui.output.lastChild;
  if (node instanceof Text && node.length < MAX_NODE_LENGTH) node.appendData(text);
  else ui.output.append(text);
  ui.copy.disabled = false;
}

function* writeSamples(options) {
  const sampleCount = model.hasItems && options.temperature !== 0 ? ITEM_COUNT : 1;
  try {
    for (let index = 0; index < sampleCount; index++) {
      // The prompt is shown with the first new text, so a sample that fails leaves nothing behind.
      let promptElement = null;
      const showPrompt = () => (promptElement ??= appendElement(ui.output, "b", options.seed));
      for (const value of engine.sample(options)) {
        if (isText(value)) {
          showPrompt();
          appendOutput(value);
        }
        yield value;
      }
      showPrompt();
      if (model.hasItems) appendOutput(hasSingleLineItems ? "\n" : "\n\n");
    }
    setWriting(false, "Done.");
  } catch (error) {
    setWriting(false, formatError(error));
  }
}

function startWriting(event) {
  event.preventDefault();
  ui.output.replaceChildren();
  ui.copy.disabled = true;
  ui.copyStatus.textContent = "";
  setWriting(true, "Writing…");
  ui.outputBox.scrollIntoView({ block: "nearest" });
  const length = ui.length.value ? +ui.length.value : null, temperature = ui.auto.checked ? null : +ui.temperature.value;
  startTask("write", writeSamples({ seed: ui.prompt.value, length, temperature, label: getLabel() }));
}

/** Shows the temperature, and what an empty length means with it. */
function updateControls() {
  const ending = ui.auto.checked && engine.ending;
  ui.temperatureValue.textContent = ui.auto.checked ? "auto" : (+ui.temperature.value).toFixed(2);
  ui.length.placeholder = ending ? `To the end of a ${ending.hasSentences ? "sentence" : "line"}` : model.defaultLength;
}

function stopWriting() {
  tasks.write = null;
  setWriting(false, "Stopped.");
}

async function copyOutput() {
  try {
    await navigator.clipboard.writeText(ui.output.textContent);
    ui.copyStatus.textContent = "Copied.";
  } catch {
    getSelection().selectAllChildren(ui.output);
    ui.copyStatus.textContent = "The text is selected. Copy it from there.";
  }
}

function handleKeyDown(event) {
  if (event.key === "Escape") ui.stop.click();
  const shouldSubmit = event.ctrlKey || event.metaKey || (hasSingleLineItems && event.target === ui.prompt);
  if (event.key === "Enter" && !event.isComposing && shouldSubmit) {
    event.preventDefault();
    ui.form.requestSubmit();
  }
}

const updateCandidates = () => startTask("predict", showCandidates());
const tokenUnit = model.hasWords ? "words" : "characters";

document.title = ui.name.textContent = model.name;
ui.lengthName.textContent = `${model.hasItems ? "Max new" : "New"} ${tokenUnit}`;
ui.labelField.hidden = !model.labels.length;
for (const label of model.labels) appendElement(ui.label, "option", label);
if (hasSingleLineItems) Object.assign(ui.prompt, { enterKeyHint: "go", rows: 1 });
ui.output.classList.toggle("multiline-items", model.hasItems && !hasSingleLineItems);

ui.auto.oninput = updateControls;
ui.temperature.oninput = ui.temperature.onclick = () => {
  ui.auto.checked = false;
  updateControls();
};
ui.prompt.oninput = ui.label.onchange = updateCandidates;
ui.form.onsubmit = startWriting;
ui.stop.onclick = stopWriting;
ui.copy.onclick = copyOutput;
document.onkeydown = handleKeyDown;
// This fires on load, and after Back or a reload, when the browser restores the fields without an input event.
window.onpageshow = () => {
  updateControls();
  updateCandidates();
};
