"""`--best`: beam search that widens until no pruned prefix could have been among the results."""

import math

import numpy as np
from numpy.typing import NDArray

from charrnn.data.tokenizer import Ids
from charrnn.errors import SettingError, format_option_name
from charrnn.generation.constraints import Constraints
from charrnn.generation.constraints.automaton import AutomatonMask
from charrnn.generation.decoder import Batch, prefill
from charrnn.generation.stopping import Hypothesis, SampleChunk
from charrnn.inference.engine import Engine

_INITIAL_WIDTH, _WIDTH_MULTIPLIER = 16, 8
_MAX_FLOPS = 6e10  # a second or two; a wider search that would cost more is not started
MAX_BYTES = 1 << 28
_STATE_COPIES = 2  # reordering the rows copies their state
_CANDIDATE_BYTES, _HYPOTHESIS_BYTES = 64, 1000  # for each next token of a row, and for each row
_ROW_OVERHEAD_FLOPS = 400_000  # the Python work for a row takes as long as this many
_NLL_PER_MISSING_TOKEN, _NLL_PER_MISSING_SENTENCE = 5.0, 15.0
_PESSIMISTIC_MULTIPLIER, _PESSIMISTIC_FRACTION = 6, 0.25
_ITEMS_PER_ROW = 4  # items end at different steps, so a beam finds more of them than its width


def search_best(
    engine: Engine, constraints: Constraints, seed: str, count: int
) -> list[SampleChunk]:
    """Returns the `count` likeliest results. With no label, it marginalises over the labels."""
    model, label_id = constraints.model, constraints.label_id
    engine = engine if label_id else engine.marginalize_labels()
    label_count = 1 if label_id else max(1, len(model.labels))
    row_flops = model.config.flops * label_count + _ROW_OVERHEAD_FLOPS
    row_bytes = _STATE_COPIES * engine.estimate_row_bytes(len(seed) + constraints.length)
    row_bytes += _HYPOTHESIS_BYTES + _CANDIDATE_BYTES * len(model.tokenizer)
    max_width = max(1, MAX_BYTES // row_bytes)
    max_count = max_width * _ITEMS_PER_ROW if constraints.has_items else max_width
    if count > max_count:
        advice = f", or give {format_option_name('label')}" if label_count > 1 else ""
        raise SettingError(
            f"a search of {model.name} has memory for {max_count:,} results, and"
            f" {format_option_name('count')} is {count:,}. Lower it{advice}."
        )
    width = min(max(_INITIAL_WIDTH, 2 * count), max_width)
    while True:
        batch = prefill(engine, constraints, [seed], np.array([label_id]))
        results, is_exact, row_count = _run_beam(batch, width, count)
        if is_exact or width == max_width or row_count * _WIDTH_MULTIPLIER * row_flops > _MAX_FLOPS:
            return results
        width = min(width * _WIDTH_MULTIPLIER, max_width)


def _run_beam(batch: Batch, width: int, count: int) -> tuple[list[SampleChunk], bool, int]:
    """Returns the results, whether they are provably the best, and the number of rows computed."""
    constraints, masks = batch.constraints, batch.create_masks(masked=True)
    if not batch.remaining_steps:
        return [batch.hypotheses[0].pop_chunk()._replace(finish="length")], True, 0
    results: dict[str, tuple[float, SampleChunk]] = {}  # a score includes the stop string
    scores, row_count = np.zeros(1), 0
    min_result_score = max_pruned_score = -math.inf
    while len(scores):
        log_probs, _, masked = batch.compute_log_probs([], masks)
        totals = scores[:, None] + log_probs
        is_viable = (masked > -np.inf) & (totals > min_result_score)
        if not is_viable.any():
            break
        candidates, pruned_score = _select_candidates(batch, totals, is_viable, width, count)
        rows, tokens = np.divmod(candidates, batch.vocab_size)
        scores, log_probs = totals[rows, tokens], log_probs[rows, tokens]
        hypotheses = batch.fork_rows(rows, tokens, log_probs, log_probs)
        max_pruned_score, row_count = max(max_pruned_score, pruned_score), row_count + len(rows)
        for score, token, hypothesis in zip(scores.tolist(), tokens, hypotheses, strict=True):
            result = _get_result(constraints, hypothesis, token)
            if result and score > results.get(result.text, [-math.inf])[0]:
                results[result.text] = score, result
        if len(results) >= count:
            results = {x[1].text: x for x in sorted(results.values(), reverse=True)[:count]}
            min_result_score = min(results.values())[0]
        scores = scores[[not hypothesis.finish for hypothesis in hypotheses]]
        if constraints.sentence_count:
            scores[[not hypothesis.has_valid_start() for hypothesis in batch.hypotheses]] = -np.inf
    ranked_results = [result for _, result in sorted(results.values(), reverse=True)]
    return ranked_results, max_pruned_score <= min_result_score, row_count


def _get_result(constraints: Constraints, hypothesis: Hypothesis, token: int) -> SampleChunk | None:
    """A sentence is scored at its last character, without the text that would confirm its end."""
    if constraints.can_end_sentence[token] and not hypothesis.finish:
        hypothesis = hypothesis.copy()
        hypothesis.extend("", [], "end")
    result = hypothesis.pop_chunk() if hypothesis.finish else None
    return result if result and constraints.accept(result) else None


def _select_candidates(
    batch: Batch, totals: NDArray[np.float64], is_viable: NDArray[np.bool_], width: int, count: int
) -> tuple[Ids, float]:
    """Returns the flat indices to keep of `totals` (batch, vocab), and the best pruned score.

    Tokens that can end a result have a separate quota. They would otherwise lose, at every step,
    to prefixes whose score does not yet include an end.
    """
    can_end = batch.constraints.can_end_sentence.copy()
    can_end[batch.constraints.eos_id] = True
    groups, pruned_score = [], -math.inf
    for is_in_group, quota in ((~can_end, width), (can_end, max(width, count))):
        indices = np.flatnonzero(is_viable & is_in_group)
        if len(indices) > quota:
            nlls, remaining = -totals.take(indices), _estimate_remaining_nlls(batch, indices)
            kept = np.argpartition(nlls + remaining, quota)[:quota]
            if np.any(remaining):  # a few more, in case the estimate is far too low
                extra_count = int(quota * _PESSIMISTIC_FRACTION)
                order = np.argpartition(nlls + _PESSIMISTIC_MULTIPLIER * remaining, extra_count)
                kept = np.union1d(kept, order[:extra_count])
            indices, nlls[kept] = indices[kept], np.inf
            pruned_score = max(pruned_score, -nlls.min())
        groups.append(indices)
    return np.concatenate(groups), pruned_score


def _estimate_remaining_nlls(batch: Batch, candidates: Ids) -> NDArray[np.float64] | float:
    """Estimates the cost of completing each candidate, so that those near a match are kept."""
    constraints = batch.constraints
    nlls: NDArray[np.float64] | float = 0.0
    for mask in batch.stateful_processors:
        if constraints.is_conditioned and isinstance(mask, AutomatonMask):
            token_counts = mask.automaton.costs[mask.states]
            token_counts[:, constraints.eos_id] = 0
            nlls = nlls + _NLL_PER_MISSING_TOKEN * token_counts.take(candidates)
    if (constraints.sentence_count or 0) > 1:
        counts = np.array([max(1, x.count_missing_sentences()) for x in batch.hypotheses])
        nlls = nlls + _NLL_PER_MISSING_SENTENCE * counts[candidates // batch.vocab_size]
    return nlls
