"""Seeded texts whose structure a tiny model can learn."""

import random

_rng = random.Random(0)
_SUBJECTS = ["The cat", "A dog", "The old king", "My sister", "René", "Every sailor"]
_VERBS = ["sees", "follows", "paints", "forgets", "quickly finds", "wants"]
_OBJECTS = ["the river", "a brown fox", "the café", "her garden", "a naïve plan", "the moon"]
_SYLLABLES = [consonant + vowel for consonant in "bdklmnrstz" for vowel in "aeio"]


def _generate_sentence():
    words = " ".join(_rng.choice(part) for part in (_SUBJECTS, _VERBS, _OBJECTS))
    return _rng.choice([f"{words}.", f"{words}.", f'"{words}?"'])


PROSE = "".join(f"{_generate_sentence()} {_generate_sentence()}\n" for _ in range(300))
NAMES = "".join(
    sorted("".join(_rng.choices(_SYLLABLES, k=_rng.randint(2, 4))) + "\n" for _ in range(2000))
)
CELLS = ["lstm", "gru", "rnn", "rnn-relu"]
LOG = "".join(
    _rng.choices(
        ["GET /health 200 OK\n", "GET /index 404 Missing\n", "POST /login 401 Denied\n"],
        [90, 5, 5],
        k=1500,
    )
)
TABLE = "".join(f"| {_rng.randrange(100):02} | 0.00 | 0.00 | 0.00 | none |\n" for _ in range(800))
SONG = "".join(
    f"{_generate_sentence()}\nHey ho, hey ho, hey ho, the wind and the rain\n" for _ in range(400)
)
WITH_TABLE = {"ngrams": "2,3,5"}
SURNAMES = [
    ("".join(_rng.choices(_SYLLABLES, k=2)) + suffix, label)
    for label, suffix, count in (
        ("Italian", "ini", 600),
        ("Russian", "ov", 300),
        ("Greek", "is", 100),
    )
    for _ in range(count)
]
SURNAMES_CSV = "name,language\n" + "".join(f"{name},{label}\n" for name, label in SURNAMES)
_NAMES = NAMES.split()
PAIRS = [
    (f"{last}, {first}", f"{first.title()} {last.title()}")
    for first, last in zip(_rng.sample(_NAMES, 900), _rng.sample(_NAMES, 900), strict=True)
]
PAIRS_TSV = "given\ttidy\n" + "".join(f"{source}\t{target}\n" for source, target in PAIRS)
_PHONEMES = {"a": "ɑː", "e": "ɛ", "i": "iː", "o": "oʊ", "z": "ts", "r": "ɹ", "k": "k ʰ"}
PHONES = [
    (name, " ".join(_PHONEMES.get(letter, letter) for letter in name))
    for name in sorted({*_NAMES})[::2]
]
LABELLED = {"text": SURNAMES_CSV, "column": "name", "label_column": "language"}


def generate_log(line_count, seed, hour=10):
    rng = random.Random(seed)
    return [
        f"{hour}:{rng.randrange(60):02}:{rng.randrange(60):02} {rng.choice(['ann', 'bob'])}"
        f" {rng.choice(['opened', 'closed', 'saved'])} id={rng.getrandbits(24):x}"
        + "".join(f" {rng.randrange(100)}ms" for _ in range(rng.choice([1, 2, 6])))
        for _ in range(line_count)
    ]


TIME_PATTERN = r"\d\d:\d\d:\d\d"
MASKED_LOG = {
    "text": "\n".join(generate_log(4000, 0)) + "\n",
    "lines": True,
    "mask": (TIME_PATTERN, r"(?<=id=)\w+"),
    "valid_fraction": 0.4,
    "steps": 150,
}
