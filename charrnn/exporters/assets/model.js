// Exported by charrnn. This module has no dependencies, and runs in a browser or in Node.
// It contains the whole model, which can reproduce its training text.

/**
 * @typedef {object} SampleOptions
 * @property {string} [seed] The prompt.
 * @property {number} [length] The number of new characters or words. For an item, the maximum. With neither it
 *   nor `temperature`, running text goes on past `defaultLength` to the end of a sentence or a line.
 * @property {number} [temperature] 0 is greedy, and 1 keeps the model's probabilities. By default, the sampler is
 *   fitted to the corpus and follows its format.
 * @property {number} [particles] The continuations that are kept while drawing. 1 is plain sampling, and is the
 *   default if `temperature` is given.
 * @property {string | string[]} [stop] The text ends before the first of these.
 * @property {number} [minLength] The minimum number of new characters or words in an item.
 * @property {string} [label] By default, a labelled model samples one from p(label | seed).
 * @property {number} [rngSeed] The same number gives the same text.
 * @property {boolean} [allowLoops] Disables the loop guard.
 */

const UNKNOWN_ID = 0;
const GREEDY_TEMPERATURE = 1e-6; // lower temperatures are treated as 0
const CHECKPOINT_INTERVAL = 64; // in prompt tokens
const MAX_RECENT_TOKENS = 256; // that a History searches without an index
const MAX_REJECTED_TOKENS = 20000;
const MAX_SHORT_ITEMS = 200; // after these are rejected, minLength is enforced by a mask

// The characters that Python's str.strip removes. JavaScript's \s lacks U+001C to U+001F and U+0085.
const SPACE = "[\\p{White_Space}\\x1c-\\x1f]";
const LEADING_SPACE = new RegExp(`^${SPACE}+`, "u");
const TRAILING_SPACE = new RegExp(`(?<!${SPACE})${SPACE}+$`, "u");
const TRAILING_NEWLINE = /(\r?\n)?(?<!\r)\r*\n?$/;

const isBlank = (text) => !text.replace(LEADING_SPACE, "");
const normalizeText = (text) => String(text).replace(/\r\n?/g, "\n").replaceAll("\ufeff", "").normalize("NFC");
const sigmoid = (x) => 1 / (1 + Math.exp(-x));
const tanh = (x) => 2 * sigmoid(2 * x) - 1; // faster than Math.tanh
const sum = (values) => values.reduce((total, value) => total + value, 0);
const listDistinct = (values) => [...new Set(values)];
const takeLast = (text, count) => Array.from(text.slice(-2 * count)).slice(-count).join(""); // in code points
const floorLog4 = (value) => (31 - Math.clz32(value)) >> 1;
const argmax = (values) => values.reduce((best, value, index) => (value > values[best] ? index : best), 0);

/** Updates the hidden state h and the cell state c in place, from the gates' input terms x and recurrent terms r. */
const CELLS = {
  lstm(x, r, h, c) {
    for (let i = 0, d = h.length; i < d; i++) {
      const candidate = tanh(x[2 * d + i] + r[2 * d + i]);
      c[i] = sigmoid(x[d + i] + r[d + i]) * c[i] + sigmoid(x[i] + r[i]) * candidate;
      h[i] = sigmoid(x[3 * d + i] + r[3 * d + i]) * tanh(c[i]);
    }
  },
  gru(x, r, h) {
    for (let i = 0, d = h.length; i < d; i++) {
      const candidate = tanh(x[2 * d + i] + sigmoid(x[i] + r[i]) * r[2 * d + i]);
      h[i] = candidate + sigmoid(x[d + i] + r[d + i]) * (h[i] - candidate);
    }
  },
  rnn: (x, r, h) => h.forEach((_, i) => (h[i] = tanh(x[i] + r[i]))),
  "rnn-relu": (x, r, h) => h.forEach((_, i) => (h[i] = Math.max(0, x[i] + r[i]))),
};

const MAX_VECTORS = 8, BLOCK_ROWS = 8, LANES = 4, FLOAT_BYTES = 4, PAGE_BYTES = 65536;

/**
 * Returns a WebAssembly module whose `multiplyBlock(matrix, vector)` multiplies BLOCK_ROWS rows of `width` floats by a
 * zero-padded vector, both at byte addresses. It stores each row's LANES partial sums from address 0.
 */
function assembleKernel(width) {
  const encode = (value) => (value < 64 ? [value] : [(value & 127) | 128, ...encode(value >> 7)]); // LEB128
  const get = (local) => [0x20, local], set = (local) => [0x21, local], constant = (value) => [0x41, encode(value)];
  const load = (offset) => [0xfd, 0x00, 0, encode(offset)], store = (offset) => [0xfd, 0x0b, 0, encode(offset)];
  const [I32, V128, I32_ADD, I32_LESS, LOOP, REPEAT_IF, END] = [0x7f, 0x7b, 0x6a, 0x49, [0x03, 0x40], [0x0d, 0], 0x0b];
  const F32X4_ADD = [0xfd, 0xe4, 1], F32X4_MULTIPLY = [0xfd, 0xe6, 1];
  const [matrix, vector, vectorEnd, values, firstSum] = [0, 1, 2, 3, 4], rows = [...Array(BLOCK_ROWS).keys()]; // locals
  const code = [
    [2, [1, I32], [1 + BLOCK_ROWS, V128]], // declares the locals after the two parameters
    [get(vector), constant(width * FLOAT_BYTES), I32_ADD, set(vectorEnd)],
    LOOP,
    [get(vector), load(0), set(values)],
    rows.map((row) => [
      [get(matrix), load(row * width * FLOAT_BYTES), get(values), F32X4_MULTIPLY],
      [get(firstSum + row), F32X4_ADD, set(firstSum + row)],
    ]),
    [matrix, vector].map((pointer) => [get(pointer), constant(LANES * FLOAT_BYTES), I32_ADD, set(pointer)]),
    [get(vector), get(vectorEnd), I32_LESS, REPEAT_IF, END],
    rows.map((row) => [constant(0), get(firstSum + row), store(row * LANES * FLOAT_BYTES)]),
    END,
  ];
  const withLength = (...parts) => [encode(parts.flat(Infinity).length), parts];
  const name = (text) => withLength(Array.from(text, (character) => character.charCodeAt(0)));
  return new WebAssembly.Module(new Uint8Array([
    [0x00, 0x61, 0x73, 0x6d, 1, 0, 0, 0], // the magic number and the version
    [1, withLength(1, 0x60, 2, I32, I32, 0)], // types: (i32, i32) -> ()
    [2, withLength(1, name("host"), name("memory"), 2, 0, 0)], // imports
    [3, withLength(1, 0)], // functions
    [7, withLength(1, name("multiplyBlock"), 0, 0)], // exports
    [10, withLength(1, withLength(code))],
  ].flat(Infinity)));
}

/** `assembleKernel`'s function in JavaScript, four rows at a time. "| 0" avoids overflow checks. */
function multiplyBlockInJavaScript(heap, width, matrix, vector) {
  for (let row = 0; row < BLOCK_ROWS; row += 4) {
    let sum0 = 0, sum1 = 0, sum2 = 0, sum3 = 0;
    for (let i = (matrix >> 2) + row * width, j = vector >> 2, end = j + width; j < end; i++, j++) {
      const value = heap[j];
      sum0 += heap[i] * value;
      sum1 += heap[(i + width) | 0] * value;
      sum2 += heap[(i + 2 * width) | 0] * value;
      sum3 += heap[(i + 3 * width) | 0] * value;
    }
    [heap[row * LANES], heap[(row + 1) * LANES], heap[(row + 2) * LANES], heap[(row + 3) * LANES]] = [sum0, sum1, sum2, sum3];
  }
}

/** Returns a heap of `size` floats, and the kernel on it. A Content-Security-Policy may forbid WebAssembly. */
function createKernel(width, size) {
  try {
    const kernel = assembleKernel(width), memory = new WebAssembly.Memory({ initial: Math.ceil((size * FLOAT_BYTES) / PAGE_BYTES) });
    return { heap: new Float32Array(memory.buffer), ...new WebAssembly.Instance(kernel, { host: { memory } }).exports };
  } catch {
    const heap = new Float32Array(size);
    return { heap, multiplyBlock: multiplyBlockInJavaScript.bind(null, heap, width) };
  }
}

/** A row-major matrix and a bias. Its heap holds the partial sums, a batch of vectors, and the matrix. */
class Linear {
  constructor(matrix, bias) {
    const width = matrix.length / bias.length, stride = width + LANES, matrixStart = BLOCK_ROWS * LANES + MAX_VECTORS * stride;
    Object.assign(this, { bias, width, stride, matrixStart }, createKernel(width, matrixStart + matrix.length + BLOCK_ROWS * stride));
    this.heap.set(matrix, matrixStart);
  }

  /** Returns matrix @ vector + bias for each of `vectors`. A vector that is repeated is multiplied once. */
  apply(vectors) {
    const inputs = listDistinct(vectors), outputs = [];
    while (outputs.length < inputs.length) outputs.push(...this.applyToBatch(inputs.slice(outputs.length, outputs.length + MAX_VECTORS)));
    return vectors.map((vector) => outputs[inputs.indexOf(vector)]);
  }

  /** Each block of rows meets every vector while it is in the CPU's cache. */
  applyToBatch(vectors) {
    const { heap, multiplyBlock, bias, width, stride, matrixStart } = this, outputs = vectors.map(() => new Float64Array(bias));
    vectors.forEach((vector, index) => heap.set(vector, BLOCK_ROWS * LANES + index * stride));
    for (let start = 0; start < bias.length; start += BLOCK_ROWS) {
      for (let index = 0; index < outputs.length; index++) {
        multiplyBlock((matrixStart + start * width) * FLOAT_BYTES, (BLOCK_ROWS * LANES + index * stride) * FLOAT_BYTES);
        const output = outputs[index], end = Math.min(start + BLOCK_ROWS, output.length);
        for (let row = start, i = 0; row < end; row++, i += LANES) output[row] += heap[i] + heap[i + 1] + heap[i + 2] + heap[i + 3];
      }
    }
    return outputs;
  }
}

/** output += scale * matrix[row] */
function addRow(output, matrix, row, scale = 1) {
  for (let i = 0, offset = row * output.length; i < output.length; i++) output[i] += scale * matrix[offset + i];
}

function logSumExp(values) {
  const maximum = values[argmax(values)];
  return maximum + Math.log(sum(values.map((value) => Math.exp(value - maximum))));
}

function logSoftmax(logits) {
  const logTotal = logSumExp(logits);
  return logits.map((logit) => logit - logTotal);
}

function decodeBase64(text) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(text);
  const binary = atob(text), bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  return bytes;
}

/** Returns a generator of uniform numbers in [0, 1): a Weyl sequence through MurmurHash3's finaliser. */
function createRandom(state) {
  return () => {
    state = (state + 0x9e3779b9) | 0;
    let hash = Math.imul(state ^ (state >>> 16), 0x85ebca6b);
    hash = Math.imul(hash ^ (hash >>> 13), 0xc2b2ae35);
    return ((hash ^ (hash >>> 16)) >>> 0) / 2 ** 32;
  };
}

/** Returns the index at which the cumulative sum of `weights` passes `fraction` of their total. */
function invertCdf(weights, fraction) {
  let remainder = fraction * sum(weights);
  const index = weights.findIndex((weight) => (remainder -= weight) < 0);
  return index < 0 ? argmax(weights) : index;
}

/** An immutable token sequence. Its continuations share `archive`, and so copy and scan only `recent`. */
class History {
  constructor(config, archive = { tokens: [] }, recent = []) {
    Object.assign(this, { config, archive, recent, length: archive.tokens.length + recent.length });
  }

  append(token) {
    const { config, archive } = this, recent = [...this.recent, token];
    if (recent.length < MAX_RECENT_TOKENS) return new History(config, archive, recent);
    return new History(config, { tokens: archive.tokens.concat(recent).slice(-config.historyLength) });
  }

  /** The last token has age 0. Returns undefined for an age before the start. */
  getToken(age) {
    const { archive, recent, length } = this;
    return age < recent.length ? recent[recent.length - 1 - age] : archive.tokens[length - 1 - age];
  }

  /** Returns the ascending positions in the archive at which a match can end. */
  findArchivedPositions() {
    const { archive, config } = this;
    const getKey = (token, previous = 0) => token + (config.matcher.lengths[0] > 1 ? previous * config.vocabulary.length : 0);
    archive.index ??= Map.groupBy(archive.tokens.keys(), (index) => getKey(archive.tokens[index], archive.tokens[index - 1]));
    return archive.index.get(getKey(this.getToken(0), this.getToken(1))) ?? [];
  }

  /** For each slot of the copy head, returns the token that followed an earlier occurrence of a suffix. */
  findMatches() {
    const { context, lengths, occurrences, ageBuckets } = this.config.matcher;
    const maxLength = lengths.at(-1), agesByLength = lengths.map(() => []), longestAges = agesByLength.at(-1);
    const compareSuffix = (age) => {
      if (age < 1 || age > context) return;
      let length = 0;
      while (length < maxLength && length + age < this.length && this.getToken(length) === this.getToken(length + age)) length++;
      for (let i = 0; lengths[i] <= length; i++) if (agesByLength[i].length < occurrences) agesByLength[i].push(age);
    };
    for (let age = 1; age < this.recent.length; age++) compareSuffix(age);
    const positions = this.findArchivedPositions();
    for (let i = positions.length - 1; i >= 0 && longestAges.length < occurrences; i--) compareSuffix(this.length - 1 - positions[i]);
    const matches = Array(occurrences * lengths.length).fill({ candidate: UNKNOWN_ID, kind: 0 });
    agesByLength.forEach((ages, column) => ages.forEach((age, rank) => {
      const candidate = this.getToken(age - 1);
      const voteCount = ages.filter((otherAge) => this.getToken(otherAge - 1) === candidate).length;
      const bucket = Math.min(ageBuckets - 1, floorLog4(age));
      matches[rank * lengths.length + column] = { candidate, bucket, kind: 1 + bucket + ageBuckets * (voteCount - 1) };
    }));
    return matches;
  }
}

/**
 * Runs a batch of immutable states, each a {labelId, history, layers}. `labelId` counts from 1, and 0 means no
 * label. Each layer is a [hidden state, cell state].
 */
class Network {
  constructor(config, base64Weights) {
    Object.assign(this, { config, weights: {}, linears: {} });
    for (const [name, base64] of Object.entries(base64Weights)) {
      const ArrayType = name === "ngrams.values" ? Int8Array : Float32Array;
      this.weights[name] = new ArrayType(decodeBase64(base64).buffer);
    }
  }

  createState(labelId, history, fill = 0) {
    return { labelId, history, layers: this.config.hidden.map((width) => [0, 1].map(() => new Float64Array(width).fill(fill))) };
  }

  /** Returns the largest absolute difference between two recurrent states. Only an LSTM has a cell state. */
  computeStateDistance(...states) {
    const [first, second] = states.map(({ layers }) => layers.flatMap(([h, c]) => (this.config.cell === "lstm" ? [...h, ...c] : [...h])));
    return first.reduce((distance, value, index) => Math.max(distance, Math.abs(value - second[index])), 0);
  }

  /** Returns the state after each of `tokens`. */
  append(states, tokens) {
    const nextStates = states.map((state, row) => ({ ...state, history: state.history.append(tokens[row]) }));
    return this.config.window ? nextStates : this.stepLayers(nextStates, 0);
  }

  /** Returns each state's {logProbs} of the next token. A reset model reruns its window from a zero state. */
  predict(states) {
    for (let age = Math.min(this.config.window ?? 0, states[0].history.length) - 1; age >= 0; age--) states = this.stepLayers(states, age);
    const hiddenStates = states.map(({ layers }) => layers.at(-1)[0]);
    const logProbs = this.applyLayer("head", hiddenStates).map(logSoftmax);
    if (!this.config.copy) return logProbs.map((row) => ({ logProbs: row }));
    return states.map(({ history }, row) => this.applyCopyHead(logProbs[row], hiddenStates[row], history.findMatches()));
  }

  applyLayer(name, inputs, matrix = this.weights[`${name}.weight`], bias = this.weights[`${name}.bias`]) {
    return (this.linears[name] ??= new Linear(matrix, bias)).apply(inputs);
  }

  /** Adds exp(gate) to the probability of each match's candidate, and renormalises. `copyProb` is their total. */
  applyCopyHead(logProbs, hiddenState, matches) {
    const { copy } = this.config, [features] = this.applyLayer("copy.hidden", [hiddenState]);
    matches.forEach(({ kind }, slot) => addRow(features, this.weights["copy.kinds.embedding"], slot * copy.kinds + kind));
    const [gates] = this.applyLayer("copy.gate", [features.map((value) => Math.max(0, value))]);
    const probs = logProbs.map((logProb) => Math.exp(logProb) + copy.minProb);
    matches.forEach(({ candidate, kind }, slot) => {
      if (kind) probs[candidate] += Math.exp(Math.min(gates[slot], copy.maxGate));
    });
    const total = sum(probs);
    return { logProbs: probs.map((prob) => Math.log(prob / total)), matches, copyProb: 1 - 1 / total };
  }

  /** Reads each state's token of `age`. States that differ only in that token share the recurrent products. */
  stepLayers(states, age) {
    const nextStates = states.map((state) => ({ ...state, layers: [] }));
    let inputs = states.map((state) => this.embed(state, age));
    this.config.hidden.forEach((_, index) => {
      const getWeight = (name) => this.weights[`ahead.${index}.${name}`], bias = getWeight("bias");
      const inputTerms = getWeight("input") ? this.applyLayer(`${index}.input`, inputs, getWeight("input"), bias) : states.map(() => new Float64Array(bias));
      const hiddenStates = states.map(({ layers }) => layers[index][0]);
      const recurrentBias = getWeight("recurrent_bias") ?? new Float32Array(bias.length);
      const recurrentTerms = this.applyLayer(`${index}.recurrent`, hiddenStates, getWeight("recurrent"), recurrentBias);
      inputs = states.map(({ history, layers }, row) => {
        if (getWeight("table")) addRow(inputTerms[row], getWeight("table"), history.getToken(age));
        const layer = (nextStates[row].layers[index] = layers[index].map((values) => values.slice()));
        CELLS[this.config.cell](inputTerms[row], recurrentTerms[row], ...layer);
        return layer[0];
      });
    });
    return nextStates;
  }

  /** Returns the token's embedding, concatenated with the sum of the label's and the n-grams' embeddings. */
  embed({ labelId, history }, age) {
    const { config, weights } = this;
    const input = new Float64Array(config.embeddingWidth + config.featureWidth);
    const embedding = input.subarray(0, config.embeddingWidth), features = input.subarray(config.embeddingWidth);
    addRow(embedding, weights["tokens.embedding"] ?? weights["head.weight"], history.getToken(age), config.embeddingScale);
    if (labelId) addRow(features, weights["labels.embedding"], labelId - 1);
    const scales = weights["ngrams.scales"];
    for (const [offset, labelWeight, ...tokenWeights] of config.ngramHashes) {
      const tokenTerms = tokenWeights.map((weight, index) => weight * (1 + (history.getToken(age + index) ?? -1)));
      const row = (offset + labelId * labelWeight + sum(tokenTerms)) % scales.length;
      addRow(features, weights["ngrams.values"], row, scales[row]);
    }
    return input;
  }
}

/** One sequence under each candidate label. `logJoint[i]` is log p(label i) + log p(tokens | label i). */
class LabelMixture {
  constructor(network, states, logJoint) {
    Object.assign(this, { network, states, logJoint });
  }

  clone() {
    return new LabelMixture(this.network, [...this.states], [...this.logJoint]);
  }

  /** Yields after each label. `logJoint` is updated only if `shouldScore`. */
  *append(token, shouldScore) {
    for (const [index, state] of this.states.entries()) {
      if (shouldScore) this.logJoint[index] += this.network.predict([state])[0].logProbs[token];
      [this.states[index]] = this.network.append([state], [token]);
      yield;
    }
  }

  /** Returns the probabilities of the next token, marginalised over the labels. */
  *computeProbs() {
    const logPosterior = logSoftmax(this.logJoint), probs = [];
    for (const [index, state] of this.states.entries()) {
      this.network.predict([state])[0].logProbs.forEach((logProb, token) => {
        probs[token] = (probs[token] ?? 0) + Math.exp(logProb + logPosterior[index]);
      });
      yield;
    }
    return probs;
  }
}

/** Splits text into characters or, if `config.words` has patterns, into words. */
class Tokenizer {
  constructor({ vocabulary, eosId, words }) {
    Object.assign(this, { vocabulary, words, eosText: vocabulary[eosId] });
    this.ids = new Map(vocabulary.map((text, id) => [text, id]));
    for (const [name, source] of Object.entries(words?.patterns ?? {})) {
      this[name] = new RegExp(source, name === "tokenPattern" ? "gu" : "u");
    }
  }

  split(text) {
    return this.words ? Array.from(text.matchAll(this.tokenPattern), (match) => match[1]) : Array.from(text);
  }

  /** Returns the length of `text` in characters or words. Punctuation is not a word. */
  count(text) {
    return this.split(text).filter((part) => !this.words || this.letterPattern.test(part)).length;
  }

  /** Drops a trailing space if the next word implies one. */
  encodePrompt(prompt) {
    if (this.eosText && prompt.includes(this.eosText)) {
      throw new RangeError(`the start of a list item cannot span lines: remove ${JSON.stringify(this.eosText)}`);
    }
    const parts = this.split(prompt);
    if (parts.at(-1) === " " && this.impliesSpacePattern?.test(parts.at(-2) ?? "")) parts.pop();
    return parts.map((part) => this.ids.get(part) ?? UNKNOWN_ID);
  }

  /** Returns the token's text, with the space that a word implies after `prefix`. */
  decodeToken(token, prefix) {
    const text = this.vocabulary[token];
    if (!this.words) return text;
    if (prefix.endsWith(" ")) return text.replace(/^ /, "");
    return this.wordStartPattern.test(text) && this.impliesSpacePattern.test(prefix) ? " " + text : text;
  }

  /** Returns the distinct out-of-vocabulary characters or words of `text`. */
  findUnknown(text) {
    const parts = new Set(this.split(text));
    return [...parts].filter((part) => !this.ids.has(part) && !(this.words && isBlank(part))).sort();
  }

  /** Normalises a line or an item as Python's `score` does. */
  normalizeItem(text) {
    const line = normalizeText(String(text).replace(TRAILING_NEWLINE, "").replaceAll("\r", " "));
    if (!this.eosText) return line;
    const item = line.split("\n").map((part) => part.replace(TRAILING_SPACE, "")).join("\n").replace(/^\n+|(?<!\n)\n+$/g, "");
    // An item of several lines keeps its indentation.
    return (item.includes("\n") ? item : item.replace(LEADING_SPACE, "")).replaceAll(this.eosText, " ");
  }

  /** Returns the NLL of an unknown token's spelling. For words, an interpolated character trigram model gives it. */
  computeSpellingNll(text) {
    const uniformProb = 2 ** -21; // of any code point
    if (!this.words) return -Math.log(uniformProb);
    this.ngramCounts ??= Map.groupBy(this.vocabulary.slice(1).flatMap(listNgrams).flat(2), (ngram) => ngram);
    const count = (ngram) => this.ngramCounts.get(ngram)?.length ?? 0, { smoothing } = this.words;
    const interpolate = (prob, [ngram, context]) => (count(ngram) + smoothing * prob) / (count(context) + smoothing);
    return -sum(listNgrams(text).map((ngrams) => Math.log(ngrams.reduce(interpolate, uniformProb))));
  }
}

/** For each character of `word` and for its end, returns the [n-gram, context] keys of orders 1 to 3. */
function listNgrams(word) {
  const padded = Array.from(`\x01\x01${word}\x01`);
  return padded.slice(2).map((character, index) => {
    const contexts = ["", padded[index + 1], padded[index] + padded[index + 1]];
    return contexts.map((context) => [context + character, context + "\x02"]);
  });
}

/**
 * Ends a repeat that a low temperature has prolonged. A particle accumulates log(p_sample / p_model) over the
 * tokens that extend a long match, and a multiple of the sum is subtracted from the logits of such tokens.
 */
class LoopGuard {
  constructor(settings) {
    this.settings = settings;
  }

  getCandidates(matches) {
    return new Set(this.settings.slots.map((slot) => matches[slot].candidate));
  }

  penalize(logits, ratioSum, previousToken, matches) {
    if (!ratioSum) return;
    const { scales, gain, max_penalty: maxPenalty } = this.settings;
    for (const token of this.getCandidates(matches)) logits[token] -= Math.min(gain * ratioSum, maxPenalty) * scales[previousToken];
  }

  updateSum(ratioSum, token, logProbRatio, matches) {
    const { decay, repeat_decay: repeatDecay } = this.settings;
    return this.getCandidates(matches).has(token) ? Math.max(0, ratioSum * repeatDecay + logProbRatio) : ratioSum * decay;
  }
}

/**
 * The corpus's format, as the tables of a pushdown automaton. An immutable cursor has the `stack` of open pairs,
 * the `context` that the last character left (0 after a newline), and the `column`.
 */
class TextFormat {
  constructor(settings) {
    Object.assign(this, settings);
    this.categoryPatterns = settings.categories.map(([category, source]) => [category, new RegExp(source, "u")]);
  }

  getStateIndex(stack, context) {
    return (stack.at(-1) ?? 0) * this.tables.contexts.length + context;
  }

  /** Returns the cursor after `text`, which may have characters that are not in the vocabulary. */
  scan(text) {
    let stack = [], context = 0, push;
    for (const character of takeLast(text, this.maxScanLength)) {
      if (this.isProse && !context && character === "\n") stack = []; // a blank line discards the open pairs
      const key = character in this.transitions ? character : this.categoryPatterns.find(([, pattern]) => pattern.test(character))[0];
      [push, context] = this.transitions[key][this.getStateIndex(stack, context)];
      if (push > 0) stack.push(push);
      else if (push) stack.pop();
    }
    return { stack: stack.slice(-this.maxDepth), context, column: Array.from(text.slice(text.lastIndexOf("\n") + 1)).length };
  }

  advance({ stack, context, column }, token) {
    const { tables } = this, index = this.getStateIndex(stack, context), tokenClass = tables.token_classes[token];
    const push = tables.pushes[index][tokenClass], nextContext = tables.next_contexts[index][tokenClass];
    if (push) stack = push > 0 ? [...stack, push].slice(-this.maxDepth) : stack.slice(0, -1);
    return { stack, context: nextContext, column: nextContext ? column + tables.widths[token] : 0 };
  }

  /** `urgency` scales the biases that bring the sample's end nearer. */
  addBiases(logits, { stack, context, column }, urgency) {
    const { tables } = this, index = this.getStateIndex(stack, context), [isNewline, isSpace] = tables.separators;
    const biases = tables.biases[index].map((bias, tokenClass) => bias + urgency * tables.end_biases[index][tokenClass]);
    const [newlineBias, spaceBias] = (tables.line_biases[column] ?? tables.line_biases.at(-1))[context];
    tables.token_classes.forEach((tokenClass, token) => {
      logits[token] += biases[tokenClass] + newlineBias * isNewline[token] + spaceBias * isSpace[token];
    });
  }

  /** Keeps the seed's last word whole if it plausibly is. With no seed, forbids a newline and an unexpected lowercase letter. */
  biasFirstToken(logits, seed) {
    const { is_word: isWord, is_lowercase: isLowercase, separators: [isNewline] } = this.tables, logProbs = logSoftmax(logits);
    const sumProbs = (flags) => sum(flags.map((flag, token) => flag * Math.exp(logProbs[token])));
    const penalize = (flags) => flags.forEach((flag, token) => (logits[token] -= this.penalty * flag));
    const endsInWord = /(?=\p{L})[\0-\u0dff]/u.test(seed.slice(-1)); // from U+0E00 on, scripts have no spaces
    if (endsInWord && sumProbs(isWord) <= 1 - this.minWordEndProb) penalize(isWord);
    if (!seed) penalize(isNewline);
    if (!seed && sumProbs(isLowercase) < 0.5) penalize(isLowercase);
  }
}

/**
 * Ends a sample of no given length at the first end of a sentence, or else of a line, after `minLength` at which no
 * pair is open. Near `maxLength`, any line end or space will do.
 */
class Ending {
  constructor(settings, format, tokenizer) {
    Object.assign(this, settings, { format, tokenizer });
    for (const [name, source] of Object.entries(settings.patterns)) this[name] = new RegExp(source, "gu");
  }

  getUrgency(step) {
    const excess = Math.max(0, step * this.lengthPerToken - this.minLength);
    return this.maxUrgency * Math.min(1, excess / (this.maxLength - this.minLength));
  }

  isSentenceEnd({ 0: terminator, 1: nextCharacter = "", index, input }) {
    const before = takeLast(input.slice(0, index), 12);
    if (before.endsWith("No") && /\p{Nd}/u.test(nextCharacter)) return false;
    if (/\p{Lowercase}/u.test(nextCharacter) && terminator.search(this.weakEnd) === 0) return false;
    return !/^\.["'”’]*$/.test(terminator) || before.search(this.beforeInnerPeriod) < 0;
  }

  /** Returns an index in the new `text`, which is final before the index `start`, or undefined. */
  findEnd(seed, text, start) {
    const { tokenizer, minLength, maxLength } = this, length = tokenizer.count(text);
    if (length < minLength) return;
    const offset = start - takeLast(text.slice(0, start), this.contextLength).length;
    const findEnds = (pattern, isEnd = () => true) =>
      Array.from(text.slice(offset).matchAll(pattern)).filter(isEnd).map((match) => offset + match.index + match[0].length);
    const ends = this.hasSentences ? findEnds(this.sentenceEnd, (match) => this.isSentenceEnd(match)) : findEnds(this.lineEnd);
    const fallbackPattern = length < this.wordEndFraction * maxLength ? this.lineEnd : this.wordEnd;
    const fallbacks = length < this.lineEndFraction * maxLength ? [] : findEnds(fallbackPattern);
    return [...ends, ...fallbacks].find((end) => end >= start && tokenizer.count(text.slice(0, end)) >= minLength &&
      (fallbacks.includes(end) || !this.format.scan(seed + text.slice(0, end)).stack.length));
  }
}

/** A sample in progress. It buffers the text that a stop string or the ending may yet cut off. */
class Hypothesis {
  finalText = ""; // kept only for `ending`
  buffer = "";
  isCut = false;

  constructor(seed, stops, ending) {
    const lookahead = stops.reduce((count, stop) => Math.max(count, Array.from(stop).length - 1), ending?.lookahead ?? 0);
    Object.assign(this, { seed, stops, ending, lookahead });
  }

  /** Returns the text that has become final. */
  extend(newText, isLast) {
    const text = this.buffer + newText, start = this.finalText.length;
    // Each is the index at which it is complete, and the index at which it cuts.
    const cuts = this.stops.filter((stop) => text.includes(stop)).map((stop) => [text.indexOf(stop) + stop.length, text.indexOf(stop)]);
    const end = this.ending?.findEnd(this.seed, this.finalText + text, start);
    if (end) cuts.push([end - start, end - start]);
    this.isCut = cuts.length > 0;
    if (this.isCut) return text.slice(0, cuts.sort((a, b) => a[0] - b[0] || a[1] - b[1])[0][1]);
    this.buffer = isLast || !this.lookahead ? "" : takeLast(text, this.lookahead);
    const finalText = text.slice(0, text.length - this.buffer.length);
    if (this.ending) this.finalText += finalText;
    return finalText;
  }
}

/**
 * Draws the tokens of one sample. With several particles it tempers the whole sequence, by sequential Monte Carlo:
 * they are weighted by a power of their probability, and resampled after every chunk. Particles with the same tokens
 * are one object, and so share all their work.
 */
class Decoder {
  /** `request` is from `Engine.createRequest`. */
  constructor(engine, request, state) {
    Object.assign(this, request, { config: engine.config, network: engine.network, tokenizer: engine.tokenizer });
    this.firstTokenMask = engine.getFirstTokenMask(request.seed);
    const root = {
      state, // of the network, before `token`
      token: null,
      generated: new History(this.config), // which a model without a copy head matches against
      pending: [], // the tokens that are not final
      length: 0,
      cursor: this.format?.scan(request.prompt),
      ratioSum: 0,
      hasEnded: false,
    };
    this.particles = Array(request.particleCount).fill(root);
    this.logWeights = this.particles.map(() => 0);
    this.stepCount = this.finalCount = 0;
  }

  /** Extends each particle by a token, and returns the tokens that have become final. */
  step(isLast) {
    const parents = listDistinct(this.particles).filter(({ hasEnded }) => !hasEnded);
    if (parents.length) {
      let states = parents.map(({ state }) => state);
      if (this.stepCount) states = this.network.append(states, parents.map(({ token }) => token));
      const samplers = this.network.predict(states).map((prediction, row) => this.createChildSampler(parents[row], states[row], prediction));
      const children = this.particles.map((particle) => samplers[parents.indexOf(particle)]?.());
      // A particle that has ended gets the mean weight of the others.
      const scores = children.filter(Boolean).map(({ score }) => score);
      children.forEach((child, index) => (this.logWeights[index] += child?.score ?? sum(scores) / scores.length));
      this.particles = children.map((child, index) => child ?? this.particles[index]);
    }
    this.stepCount++;
    if (this.particleCount === 1) return this.particles[0].pending.splice(0);
    return isLast || this.stepCount % this.config.particles.interval === 0 ? this.resample(isLast) : [];
  }

  /** Returns a function that draws a token, and returns the particle that it leads to. */
  createChildSampler(parent, state, prediction) {
    const { logProbs, copyProb } = prediction, { guard, isGreedy } = this, isWeighted = this.particleCount > 1;
    const matches = prediction.matches ?? (guard || isWeighted ? parent.generated.findMatches() : null);
    const logits = this.processLogits(logProbs.slice(), parent, matches), maxLogit = logits[argmax(logits)];
    const weights = logits.map((logit) => Math.exp(logit - maxLogit)).map((weight) => (weight < this.minP ? 0 : weight));
    const createChild = (token) => {
      const sampleLogProb = isGreedy ? 0 : Math.log(weights[token] / sum(weights));
      return {
        state,
        token,
        generated: parent.generated.append(token),
        pending: [...parent.pending, token],
        length: parent.length + this.tokenizer.count(this.config.vocabulary[token]),
        cursor: this.format?.advance(parent.cursor, token),
        ratioSum: guard?.updateSum(parent.ratioSum, token, sampleLogProb - logProbs[token], matches),
        hasEnded: token === this.config.eosId,
        score: isWeighted ? this.scoreToken(token, logProbs[token], matches, copyProb) : 0,
      };
    };
    const children = {};
    return () => {
      const token = isGreedy ? argmax(logits) : invertCdf(weights, this.random());
      return (children[token] ??= createChild(token));
    };
  }

  /** Applies the format's biases, the loop guard, the temperature and the masks. It overwrites `logits`. */
  processLogits(logits, particle, matches) {
    const { config, format, stepCount } = this;
    for (const token of config.suppressedIds) logits[token] = -Infinity;
    if (!stepCount && format?.fitsEdges) format.biasFirstToken(logits, this.seed);
    format?.addBiases(logits, particle.cursor, this.ending?.getUrgency(stepCount) ?? 0);
    this.guard?.penalize(logits, particle.ratioSum, particle.token, matches);
    if (particle.length < this.maskedLength) logits[config.eosId] = -Infinity;
    const temperature = this.isGreedy ? 1 : this.temperature;
    return logits.map((logit, token) => (stepCount || this.firstTokenMask[token] ? logit / temperature : -Infinity));
  }

  /** Returns the token's term of a log-weight. A copied token has a fixed cost, or else a loop would be the best text. */
  scoreToken(token, logProb, matches, copyProb = 1) {
    const { particles: settings, matcher } = this.config;
    const isCandidate = matches.map(({ candidate, kind }) => kind > 0 && candidate === token);
    const copyFraction = isCandidate.includes(true) ? Math.min(1, copyProb / Math.exp(logProb)) : 0;
    // Only a match inside the new text is a repeat, so that a name in the seed may return at once.
    const bucketCount = Math.min(settings.recent_buckets, floorLog4(this.stepCount - (this.stepCount % settings.interval)));
    const isRepeat = isCandidate[settings.repeat_slot] && matches[settings.repeat_slot].bucket < bucketCount;
    const isPhrase = isCandidate[matcher.lengths.length - 1];
    const copyCost = settings.power * settings.copy_cost + settings.repeat_cost * isRepeat + settings.phrase_cost * isPhrase;
    return (1 - copyFraction) * settings.power * logProb - copyFraction * copyCost;
  }

  /** One particle is drawn to decide the final tokens, and those that agree with it are resampled systematically. */
  resample(isLast) {
    const { particles, random } = this, { interval, lag_chunks: lagChunks } = this.config.particles;
    const weights = logSoftmax(this.logWeights).map(Math.exp), leader = particles[invertCdf(weights, random())];
    const finalTokens = leader.pending.slice(0, Math.max(0, this.stepCount - this.finalCount - (isLast ? 0 : lagChunks * interval)));
    particles.forEach(({ pending }, index) => {
      if (finalTokens.some((token, position) => token !== pending[position])) weights[index] = 0;
    });
    const offset = random();
    this.particles = particles.map((_, index) => particles[invertCdf(weights, (index + offset) / particles.length)]);
    for (const { pending } of listDistinct(this.particles)) pending.splice(0, finalTokens.length);
    this.logWeights.fill(0);
    this.finalCount += finalTokens.length;
    return finalTokens;
  }
}

/**
 * Inference as generators, which yield after every network step so that a page can handle events. A yielded
 * string is new text, a number is the fraction of the prompt that has been processed, and undefined is neither.
 */
class Engine {
  constructor(config, base64Weights) {
    const tokenizer = new Tokenizer(config), format = new TextFormat(config.format);
    const ending = config.ending && new Ending(config.ending, format, tokenizer);
    Object.assign(this, { config, tokenizer, format, ending, network: new Network(config, base64Weights), caches: {} });
  }

  /** Returns [labelId, log prior] for `label`, or by default for every label. */
  getLogPriors(label) {
    const { labels, labelPriors } = this.config;
    if (label == null) return labels.length ? labelPriors.map((prior, index) => [index + 1, Math.log(prior)]) : [[0, 0]];
    if (!labels.includes(label)) throw new RangeError(`no label ${label}. The labels are: ${labels.join(", ") || "none"}`);
    return [[labels.indexOf(label) + 1, 0]];
  }

  /**
   * Returns the LabelMixture after `tokens[start]`. If `start` > 0, the state there is unknown, so two states start
   * from +1 and -1. The second has zero weight, and `readTokens` removes it once they have converged.
   */
  *createMixture(label, tokens, start = 0) {
    const logPriors = this.getLogPriors(label);
    const { network } = this, history = new History(this.config, { tokens: tokens.slice(0, start).slice(-this.config.historyLength) });
    const createState = (labelId, fill) => network.createState(labelId, history, fill);
    const mixture = start
      ? new LabelMixture(network, [1, -1].map((fill) => createState(logPriors[0][0], fill)), [0, -Infinity])
      : new LabelMixture(network, logPriors.map(([labelId]) => createState(labelId, 0)), logPriors.map(([, logPrior]) => logPrior));
    yield* mixture.append(tokens[start], false);
    return mixture;
  }

  /** Returns the LabelMixture after `prompt`. The layers read only a suffix that determines their state. */
  *prefill(prompt, label) {
    const { bosId, window, prefill } = this.config, tokens = [bosId, ...this.tokenizer.encodePrompt(prompt)];
    const canTruncate = !window && this.getLogPriors(label).length === 1; // a label's posterior needs every token
    for (let suffixLength = prefill.tokens; ; suffixLength *= 4) {
      const start = Math.floor((tokens.length - suffixLength) / prefill.alignment) * prefill.alignment;
      const cache = (this.caches[suffixLength] ??= {});
      if (!canTruncate || start < suffixLength) return yield* this.readTokens(tokens, 0, label, cache);
      const mixture = yield* this.readTokens(tokens, start, label, cache);
      if (mixture.states.length === 1) return mixture;
    }
  }

  /**
   * Returns the LabelMixture after `tokens`, which the caller must not mutate. `cache` keeps it, with a
   * checkpoint before its end, so that an edit near the end reprocesses only a few tokens.
   */
  *readTokens(tokens, start, label, cache) {
    const shouldScore = this.getLogPriors(label).length > 1; // the posterior of a single label is 1
    const isReusable = (entry) => entry && entry.label === label && entry.start === start &&
      entry.tokens.every((token, index) => index >= entry.length || token === tokens[index]);
    const cached = [cache.latest, cache.checkpoint].find(isReusable);
    if (cached?.length === tokens.length) return cached.mixture;
    const mixture = cached?.mixture.clone() ?? (yield* this.createMixture(label, tokens, start));
    for (let length = cached?.length ?? start + 1; length < tokens.length; length++) {
      if (length % CHECKPOINT_INTERVAL === 0 && length + CHECKPOINT_INTERVAL <= tokens.length) {
        cache.checkpoint = { label, tokens, start, length, mixture: mixture.clone() };
      }
      for (const _ of mixture.append(tokens[length], shouldScore)) yield (length - start) / (tokens.length - start);
      const { states } = mixture;
      if (start && states.length > 1 && this.network.computeStateDistance(...states) <= this.config.prefill.tolerance) states.pop();
    }
    cache.latest = { label, tokens, start, length: tokens.length, mixture };
    return mixture;
  }

  /** Returns the probabilities of the token after `prompt`. */
  *predict(prompt, label) {
    const mixture = yield* this.prefill(prompt, label);
    return yield* mixture.computeProbs();
  }

  /** Returns for each token whether a sample may start with it: an item is not empty, and "a " is not followed by ",". */
  getFirstTokenMask(prompt) {
    const { eosId, vocabulary, words, suppressedIds } = this.config;
    const mask = vocabulary.map((text) => !(words && prompt.endsWith(" ")) || /^[ \p{L}\p{N}]/u.test(text));
    for (const token of suppressedIds) mask[token] = false;
    if (eosId !== null && isBlank(prompt)) mask[eosId] = false;
    return mask;
  }

  /** The decoding loop. Yields the new text, and returns whether a stop string or the end of an item ended it. */
  *decode(request) {
    const { config, tokenizer } = this, { seed, prompt, length, stops, ending, label, isGreedy, random } = request;
    const { states, logJoint } = yield* this.prefill(prompt, label);
    const state = states[isGreedy ? argmax(logJoint) : invertCdf(logSoftmax(logJoint).map(Math.exp), random())];
    const decoder = new Decoder(this, request, state), hypothesis = new Hypothesis(seed, stops, ending);
    // Punctuation adds no length, so the steps of a word model have their own bound. An item's end takes one more.
    const hasItems = config.eosId !== null, maxSteps = length * config.maxStepsPerLength + hasItems;
    let text = prompt, newLength = 0;
    for (let step = 1; step <= maxSteps; step++) {
      for (const token of decoder.step(step + 1 > maxSteps)) {
        const hasEnded = token === config.eosId;
        text = hasEnded ? "" : tokenizer.decodeToken(token, text);
        newLength += tokenizer.count(text);
        if (hasItems && newLength > length) return false;
        const isLast = hasItems ? hasEnded : newLength >= length;
        yield hypothesis.extend(text, isLast) || undefined;
        if (isLast || hypothesis.isCut) return hasEnded || hypothesis.isCut;
      }
      yield;
    }
    yield hypothesis.extend("", true) || undefined;
    return false;
  }

  /** Rejection sampling: decodes items until one ends within the request's lengths, and yields its text. */
  *decodeItem(request) {
    const { seed, length, minLength, isGreedy } = request, maxRejectedTokens = MAX_REJECTED_TOKENS + 10 * length;
    for (let rejectedCount = 0, shortCount = 0; rejectedCount < maxRejectedTokens; ) {
      const shouldMask = isGreedy || shortCount >= MAX_SHORT_ITEMS || 2 * rejectedCount >= maxRejectedTokens;
      const decoder = this.decode({ ...request, maskedLength: shouldMask ? minLength : 0 }), chunks = [];
      let result;
      while (!(result = decoder.next()).done) {
        if (isText(result.value)) chunks.push(result.value);
        yield isText(result.value) ? undefined : result.value;
      }
      const text = chunks.join(""), isShort = this.tokenizer.count(text) < minLength || isBlank(seed + text);
      if (result.value && !isShort) return yield* chunks;
      if (isGreedy) break; // a retry would give the same item
      rejectedCount += chunks.length || 1;
      shortCount += isShort;
    }
    const advice = request.stops.length ? "Increase the length, or change stop." : "Increase the length.";
    throw new RangeError(`no item ${minLength ? `of minLength ${minLength} ` : ""}ended within length ${length}. ${advice}`);
  }

  /** Validates `options`, and fits those that are unset to the corpus. */
  createRequest(options) {
    validateOptions(options, ["seed", "length", "minLength", "stop", "temperature", "particles", "label", "rngSeed", "allowLoops"]);
    const { config } = this, { label, rngSeed, allowLoops } = options, isFitted = options.temperature == null;
    const seed = normalizeText(options.seed ?? ""), minLength = options.minLength ?? 0, stops = [options.stop ?? []].flat();
    const particleCount = options.particles ?? (isFitted ? config.defaultParticleCount : 1);
    const { temperature, minP } = isFitted ? config.policies[particleCount > 1 ? "particles" : "plain"] : { temperature: options.temperature };
    const ending = isFitted && options.length == null ? this.ending : null, isGreedy = temperature < GREEDY_TEMPERATURE;
    const length = options.length ?? ending?.maxLength ?? Math.max(config.defaultLength, 2 * minLength);
    const check = (name, isValid, expected) => {
      const value = typeof options[name] === "number" ? options[name] : JSON.stringify(options[name]);
      if (!isValid) throw new RangeError(`${name} is ${value}; expected ${expected}`);
    };
    check("minLength", Number.isInteger(minLength) && minLength >= 0, "an integer of at least 0");
    check("minLength", !minLength || config.eosId !== null, `0, because ${config.name} writes running text and not items`);
    check("length", length >= 0, "a number of at least 0");
    check("minLength", minLength <= length, `at most length (${length})`);
    check("temperature", temperature >= 0, "a number of at least 0");
    const { maxParticleCount } = config, isCount = Number.isInteger(particleCount) && particleCount >= 1;
    check("particles", isCount && particleCount <= maxParticleCount, `an integer from 1 to ${maxParticleCount}`);
    check("particles", particleCount === 1 || !isGreedy, "1 with a temperature of 0");
    check("stop", stops.every((stop) => isText(stop) && normalizeText(stop)), "a non-empty string, or an array of them");
    this.getLogPriors(label);
    return {
      seed, length, minLength, label, temperature, isGreedy, particleCount, ending,
      minP: minP ?? 0,
      prompt: isFitted && !seed ? config.defaultPrompt : config.languagePrefix + seed,
      stops: stops.map(normalizeText),
      format: isFitted ? this.format : null,
      guard: !allowLoops && (temperature < 1 || minP) ? new LoopGuard(config.guard) : null,
      maskedLength: 0, // below which an item cannot end
      random: rngSeed == null ? Math.random : createRandom(rngSeed),
    };
  }

  /** Validates `options` eagerly, and returns the generator of one sample. */
  sample(options) {
    const request = this.createRequest(options);
    return this.config.eosId === null ? this.decode(request) : this.decodeItem(request);
  }

  *score(text, label) {
    const { config, tokenizer } = this, item = tokenizer.normalizeItem(text);
    const mixture = yield* this.createMixture(label, [config.bosId]);
    if (!item) return { bits: null, bpc: null };
    const scoredText = item + (tokenizer.eosText ?? "");
    let spellingNll = 0;
    for (const part of tokenizer.split(scoredText)) {
      const token = tokenizer.ids.get(part) ?? UNKNOWN_ID;
      if (token === UNKNOWN_ID) spellingNll += tokenizer.computeSpellingNll(part);
      yield* mixture.append(token, true);
    }
    const bits = (spellingNll - logSumExp(mixture.logJoint)) / Math.LN2;
    return { bits, bpc: bits / Array.from(scoredText).length };
  }
}

const isText = (value) => typeof value === "string";

function* filterText(generator) {
  for (const value of generator) if (isText(value)) yield value;
}

function validateOptions(options, names) {
  if (typeof options !== "object" || options === null) {
    throw new TypeError(`options is ${JSON.stringify(options)}; expected an object with any of: ${names.join(", ")}`);
  }
  const unknownName = Object.keys(options).find((name) => !names.includes(name));
  if (unknownName !== undefined) throw new TypeError(`no option ${unknownName}. The options are: ${names.join(", ")}`);
}

function runToCompletion(generator) {
  let result;
  do result = generator.next();
  while (!result.done);
  return result.value;
}

/** Returns the module's public interface. */
function createModel(engine) {
  const { config } = engine;
  return {
    name: config.name,
    /** @type {string[]} */
    labels: config.labels,
    /** Whether it generates list items, which end with an end-of-sequence token. */
    hasItems: config.eosId !== null,
    /** Whether its tokens, and so its lengths, are words. */
    hasWords: config.words !== null,
    defaultLength: config.defaultLength,

    /**
     * Yields the new text as it becomes final. An item is yielded only once it has ended.
     * @param {SampleOptions} [options]
     * @returns {Generator<string>}
     */
    stream: (options = {}) => filterText(engine.sample(options)),

    /**
     * Returns the new text.
     * @param {SampleOptions} [options]
     * @returns {string}
     */
    sample: (options = {}) => [...filterText(engine.sample(options))].join(""),

    /**
     * Returns every possible next token, most probable first. `character` is null for the end of an item.
     * @param {string} [text]
     * @param {{label?: string}} [options]
     * @returns {{character: string | null, probability: number}[]}
     */
    predict(text = "", options = {}) {
      validateOptions(options, ["label"]);
      return runToCompletion(engine.predict(normalizeText(text), options.label))
        .map((probability, token) => ({ character: token === config.eosId ? null : config.vocabulary[token], probability }))
        .slice(UNKNOWN_ID + 1)
        .sort((a, b) => b.probability - a.probability);
    },

    /**
     * Returns the negative log-likelihood of `text` in bits, including an item's end. Both are null for an empty text.
     * @param {string} text
     * @param {{label?: string}} [options]
     * @returns {{bits: number | null, bpc: number | null}}
     */
    score(text, options = {}) {
      validateOptions(options, ["label"]);
      return runToCompletion(engine.score(text ?? "", options.label));
    },
  };
}
