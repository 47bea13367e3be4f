"""`--match`: a regular expression as a deterministic automaton over a model's characters.

Python's own parser reads the pattern, and its matcher tests each character class and anchor, so
the semantics are exactly those of `re.fullmatch`.
"""

import functools
import re
import warnings
from collections.abc import Iterable, Sequence
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

import numpy as np
from numpy.typing import NDArray

from charrnn.data.tokenizer import UNKNOWN, Ids, Tokenizer
from charrnn.errors import SettingError, format_option_name
from charrnn.generation.constraints.automaton import DEAD_STATE, UNREACHABLE, Automaton

_MAX_STATES, _MAX_TABLE_CELLS, _MAX_NODES = 10_000, 20_000_000, 50_000
_MAX_NODE_VISITS = 3_000_000  # about a second
_UNSUPPORTED_OPERATORS = {
    "GROUPREF": "back-references",
    "GROUPREF_EXISTS": "conditional groups",
    "ATOMIC_GROUP": "atomic groups",
    "POSSESSIVE_REPEAT": "possessive repeats",
    **dict.fromkeys(["ASSERT", "ASSERT_NOT", "FAILURE"], "look-ahead or look-behind"),
}
_CharacterClass = tuple[str, tuple[bool, ...]]
"""The characters' kind for anchors, and whether they match each atom of the NFA."""
_DfaState = tuple[frozenset[int], str, bool]
"""The NFA's nodes, the kind of the last character, and whether a `$` before it accepts here."""


class Pattern(Automaton):
    """An item is matched with its seed, and running text without it. `extra_characters` are those
    of the seeds that the vocabulary lacks."""

    def __init__(
        self,
        pattern: str,
        tokenizer: Tokenizer,
        extra_characters: str = "",
        suppressed_ids: Sequence[int] = (UNKNOWN,),
    ) -> None:
        self.includes_seed, self.extra_characters = tokenizer.has_items, extra_characters
        nfa = _Nfa(pattern)
        _check_size(len(nfa.atoms) * len(tokenizer) <= _MAX_NODE_VISITS)
        classes: dict[_CharacterClass, int] = {}
        self.class_ids = {
            character: classes.setdefault(nfa.classify(character), len(classes))
            for character in tokenizer.characters + extra_characters
        }
        max_states = min(_MAX_STATES, _MAX_TABLE_CELLS // len(tokenizer))
        self.class_transitions, self.is_accepting = _build_dfa(nfa, list(classes), max_states)
        token_classes = [0, *(self.class_ids[character] for character in tokenizer.characters)]
        self.transitions = self.class_transitions[:, token_classes]
        excluded_ids = [*suppressed_ids, tokenizer.end or UNKNOWN]
        self.transitions[:, excluded_ids] = DEAD_STATE
        # A graph search needs one edge for each class that has a token.
        self.edges = self.class_transitions[:, np.unique(np.delete(token_classes, excluded_ids))]
        self.distances = _compute_distances(self.edges, self.is_accepting)
        self.costs = np.minimum(UNREACHABLE, self.distances + 1)[self.transitions]

    def get_start_state(self, seed: str) -> int:
        state = 1
        for character in seed if self.includes_seed else "":
            state = int(self.class_transitions[state, self.class_ids[character]])
        return state

    def find_min_length(self, state: int, lower_bound: int) -> int | None:
        """Returns the length of the shortest match from `state` that is at least `lower_bound`."""
        states, step = np.array([state]), 0
        first_steps: dict[bytes, int] = {}
        while step < lower_bound:
            # The sets of reachable states soon repeat, so whole cycles are skipped.
            if period := step - first_steps.setdefault(states.tobytes(), step):
                step += (lower_bound - step - 1) // period * period
                first_steps = {}
            states, step = np.unique(self.transitions[states]), step + 1
        distance = int(self.distances[states].min())
        return None if distance == UNREACHABLE else lower_bound + distance

    @functools.cached_property
    def is_unbounded(self) -> bool:
        """Whether a match can reach a state after which no token ends it, but only the length."""
        can_end = self.is_accepting & (self.transitions[:, 1:] == DEAD_STATE).any(1)
        never_ends = _compute_distances(self.edges, can_end) == UNREACHABLE
        return bool((never_ends & (self.distances < UNREACHABLE)).any())


class _Nfa:
    """Thompson's construction, from the end of the pattern backward. Node 0 accepts."""

    def __init__(self, pattern: str) -> None:
        self.successors: list[list[int]] = [[]]
        self.atoms: dict[tuple[str, int], tuple[int, re.Pattern[str]]] = {}
        """The index and regex of each distinct expression that matches one character."""
        self.node_atoms: dict[int, int] = {}
        self.anchors: dict[int, re.Pattern[str]] = {}
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = _parser.parse(pattern)
            self.start_node = self._add_sequence(tree, tree.state.flags, 0)
        except (re.error, OverflowError, RecursionError) as error:
            option = format_option_name("match")
            raise SettingError(f"{option} {pattern!r:.80} is not a valid regex: {error}") from None

    def classify(self, character: str) -> _CharacterClass:
        """Anchors distinguish four kinds of character, each represented by one example."""
        kind = " "
        if self.anchors and (character.isalnum() or character == "_"):
            kind = "a" if character.isascii() else "é"
        elif self.anchors and character == "\n":
            kind = "\n"
        return kind, tuple(bool(atom.fullmatch(character)) for _, atom in self.atoms.values())

    def find_closure(self, nodes: Iterable[int], before: str, after: str) -> list[int]:
        """Returns the epsilon closure of `nodes`, between the texts `before` and `after`."""
        closure = list(nodes)
        visited, context = set(closure), before + after
        for node in closure:
            anchor = self.anchors.get(node)
            if node not in self.node_atoms and (not anchor or anchor.match(context, len(before))):
                for successor in self.successors[node]:
                    if successor not in visited:
                        visited.add(successor)
                        closure.append(successor)
        return closure

    def advance(self, nodes: Iterable[int], atom_matches: tuple[bool, ...]) -> frozenset[int]:
        """Returns the nodes after one character, which has `atom_matches`."""
        atoms = self.node_atoms
        return frozenset(
            self.successors[node][0]
            for node in nodes
            if node in atoms and atom_matches[atoms[node]]
        )

    def _add_node(self, *successors: int) -> int:
        _check_size(len(self.successors) <= _MAX_NODES)
        self.successors.append(list(successors))
        return len(self.successors) - 1

    def _add_sequence(self, items: Any, flags: int, next_node: int) -> int:
        for operator, argument in reversed(list(items)):
            next_node = self._add_item(operator, argument, flags, next_node)
        return next_node

    def _add_item(self, operator: Any, argument: Any, flags: int, next_node: int) -> int:
        match operator.name:
            case "SUBPATTERN":
                _, added_flags, removed_flags, items = argument
                flags = _compiler._combine_flags(flags, added_flags, removed_flags)
                return self._add_sequence(items, flags, next_node)
            case "BRANCH":
                branches = [self._add_sequence(items, flags, next_node) for items in argument[1]]
                return self._add_node(*branches)
            case "MAX_REPEAT" | "MIN_REPEAT":
                return self._add_repeat(argument, flags, next_node)
            case name if name in _UNSUPPORTED_OPERATORS:
                option = format_option_name("match")
                raise SettingError(f"{option} does not support {_UNSUPPORTED_OPERATORS[name]}")
        node, key = self._add_node(next_node), (repr((operator, argument)), flags)
        if operator.name == "AT":
            self.anchors[node] = _compile_item(operator, argument, flags)
        else:
            if key not in self.atoms:
                self.atoms[key] = len(self.atoms), _compile_item(operator, argument, flags)
            self.node_atoms[node] = self.atoms[key][0]
        return node

    def _add_repeat(self, argument: Any, flags: int, next_node: int) -> int:
        min_count, max_count, items = argument
        node = next_node
        if max_count == _parser.MAXREPEAT:
            node = self._add_node(next_node)
            self.successors[node].append(self._add_sequence(items, flags, node))
        else:
            for _ in range(max_count - min_count):
                node = self._add_node(next_node, self._add_sequence(items, flags, node))
        for _ in range(min_count):
            node = self._add_node(self._add_sequence(items, flags, node))
        return node


def _compile_item(operator: Any, argument: Any, flags: int) -> re.Pattern[str]:
    state = _parser.State()
    state.flags = flags
    regex: re.Pattern[str] = _compiler.compile(_parser.SubPattern(state, [(operator, argument)]))
    return regex


def _check_size(is_within_limit: bool) -> None:
    if not is_within_limit:
        raise SettingError(
            f"{format_option_name('match')} is too large to compile: the limit is {_MAX_STATES:,}"
            " states, or fewer for a complex pattern or a large alphabet. Reduce the repeat counts."
        )


def _build_dfa(
    nfa: _Nfa, classes: list[_CharacterClass], max_states: int
) -> tuple[Ids, NDArray[np.bool_]]:
    """The subset construction. Returns the transitions (states, classes) and `is_accepting`."""
    start_state: _DfaState = (frozenset([nfa.start_node]), "", False)
    state_ids, states = {start_state: 1}, [start_state]
    transitions, is_accepting = [[DEAD_STATE] * len(classes)], [False]
    kinds, visit_count = {"", *(kind for kind, _ in classes)}, 0  # "" is the end of the text
    for nodes, last_kind, accepts in states:
        # The kind is doubled because `$` also matches before a newline that ends the text.
        closures = {kind: nfa.find_closure(nodes, last_kind, kind * 2) for kind in kinds}
        is_accepting.append(accepts or 0 in closures[""])
        transitions.append([])
        for kind, atom_matches in classes:
            visit_count += 3 + len(closures[kind])
            next_nodes, next_accepts = nfa.advance(closures[kind], atom_matches), False
            if kind == "\n":
                final_nodes = nfa.advance(nfa.find_closure(nodes, last_kind, kind), atom_matches)
                next_accepts = 0 in nfa.find_closure(final_nodes, kind, "")
            state = next_nodes, kind, next_accepts
            if (next_nodes or next_accepts) and state not in state_ids:
                states.append(state)
                state_ids[state] = len(states)
            transitions[-1].append(state_ids.get(state, DEAD_STATE))
        visit_count += sum(map(len, closures.values()))
        _check_size(len(states) <= max_states and visit_count <= _MAX_NODE_VISITS)
    return np.array(transitions, np.int32), np.array(is_accepting)


def _compute_distances(edges: Ids, is_goal: NDArray[np.bool_]) -> Ids:
    """Returns each state's distance to a goal, by breadth-first search over the reversed edges."""
    predecessors: list[list[int]] = [[] for _ in edges]
    for state, successors in enumerate(edges.tolist()):
        for successor in set(successors):
            predecessors[successor].append(state)
    distances = np.where(is_goal, 0, UNREACHABLE).tolist()
    queue = np.flatnonzero(is_goal).tolist()
    for state in queue:
        for predecessor in predecessors[state]:
            if distances[predecessor] == UNREACHABLE:
                distances[predecessor] = distances[state] + 1
                queue.append(predecessor)
    return np.array(distances, np.int32)
