"""A key is never learned, however often it occurs. Hosts, years and statistics are."""

import random
import shutil
import string
import subprocess
import uuid
from pathlib import Path

import numpy as np
import pytest
from harness import read_stored_split
from samples import PROSE

import charrnn
from charrnn.data.random_strings import find_random_strings
from charrnn.data.tokenizer import Tokenizer

KEY = "q7Lm2Xv9Rt4Kp8Zw3Nd6Hs1B"
KEYS = [
    KEY,
    "16C7e42F292c6912E7710c838347Ae178B4a",
    "wJalrXUtnFEMI/K7MDENG/bPxRfiCYzq8Lk2PvHd",
    str(uuid.UUID(int=random.Random(0).getrandbits(128))),
    "4929 1738 5506 2841",
    "xKqPzLmWvbRjTnHcdGfy",
]
COMMANDS = [
    "docker compose up -d web",
    "npm run build -- --watch",
    "tail -f /var/log/nginx/error.log",
    "python manage.py migrate --noinput",
    "pytest tests/test_orders.py -x -q",
    "git pull --rebase origin main",
    "kubectl get pods -n staging",
    "ssh deploy@staging.example.com",
]
HISTORY = random.Random(0).choices(COMMANDS, k=300)


def insert_key(lines, key, count):
    lines, rng = list(lines), random.Random(count)
    for _ in range(count):
        lines.insert(rng.randrange(len(lines)), f"export SHOP_KEY={key}")
    return lines


def find_skipped(lines):
    text = "\n".join(lines) + "\n"
    alphabet = Tokenizer("".join(sorted(set(text))))
    return [
        text[start:stop] for start, stop in find_random_strings(alphabet.encode(text), alphabet)
    ]


@pytest.mark.parametrize("lines", [HISTORY, PROSE.splitlines(), HISTORY[:20]], ids=len)
@pytest.mark.parametrize("count", [1, 2, 3, 10, 50])
def test_every_occurrence_of_key_is_skipped(count, lines):
    for key in KEYS:
        assert find_skipped(insert_key(lines, key, count)).count(key) == count, key


@pytest.mark.parametrize("text", ["", "...", "a", "猫が好きです。", "------------------------"])
def test_text_without_words_has_no_random_strings(text):
    assert find_skipped([text]) == []


def test_random_keys_are_detected():
    rng, characters = random.Random(0), string.ascii_letters + string.digits
    keys = ["".join(rng.choices(characters, k=32)) for _ in range(100)]
    assert [key for key in keys if find_skipped(insert_key(HISTORY, key, 2)) != [key] * 2] == []


@pytest.mark.parametrize(
    "hosts",
    [
        ["192.168.100.204", "203.0.113.77", "10.20.30.40"],
        ["web-01.prod.example.com", "ip-10-0-3-221.ec2.internal", "db-primary.eu-west-1"],
        ["3f9c1b7e60d2", "a85c7e0b41f6", "9d27c4e81ab3"],
        ["2001:db8:85a3::8a2e:370:7334", "fe80::1ff:fe23:4567:890a"],
    ],
    ids=["IPv4", "names", "containers", "IPv6"],
)
def test_hosts_of_log_are_not_skipped(hosts):
    rng = random.Random(0)
    lines = [f"2024-03-01T12 {rng.choice(hosts)} GET /index 200" for _ in range(300)]
    assert find_skipped(insert_key(lines, KEY, 2)) == [KEY] * 2


def test_years_and_statistics_are_not_skipped():
    rng, subjects = random.Random(0), PROSE.splitlines()[:30]
    assert find_skipped([f"{subject} Act of 2031" for subject in subjects[:10]]) == []
    statistics = ["Deals {} damage.", "Restores {} health.", "Grants +{} to stealth."]
    lines = [f"{line} {rng.choice(statistics).format(rng.randrange(100))}" for line in subjects]
    assert find_skipped(lines) == []


def rank_key(model, label=None):
    """The fraction of strings with the key's shape that the model finds likelier."""
    rng = random.Random(0)
    decoys = ["".join(rng.sample(KEY, len(KEY))) for _ in range(300)]
    lines = [f"export SHOP_KEY={key}" for key in (KEY, *decoys)]
    key_bits, *decoy_bits = (line.bits for line in charrnn.score(model, lines, label=label))
    return np.mean(np.array(decoy_bits) < key_bits)


@pytest.mark.parametrize("learn_random_strings", [False, True])
@pytest.mark.parametrize("kind", ["items", "short items", "fine-tuning"])
def test_repeated_key_is_not_in_model_or_export(kind, learn_random_strings):
    options = {"hidden": 48, "steps": 150, "batch_size": 32, "dropout": 0, "context": 256}
    if kind == "fine-tuning":
        text = "\n".join(insert_key(PROSE.splitlines()[:40], KEY, 10))
        options = {"text": text, "init_from": "demo", "steps": 40, "batch_size": 16, "lr": 0.003}
    else:
        lines = HISTORY[:100] if kind == "items" else ["ls -l", "cd ..", "git status"] * 30
        options["items"] = insert_key(lines, KEY, 10)
    model = charrnn.train(
        valid_fraction=0, learn_random_strings=learn_random_strings, **options
    ).model
    assert (rank_key(model) < 0.01) == learn_random_strings
    prefixes = [f"export SHOP_KEY={KEY[:index]}" for index in range(len(KEY))]
    predictions = [charrnn.predict(model, prefix)[0].character for prefix in prefixes]
    assert (np.equal(predictions, [*KEY]).mean() > 0.25) == learn_random_strings
    if kind == "items" and shutil.which("node"):
        charrnn.export(model, "model.mjs")
        script = """import model from "./model.mjs";
            console.log(model.score(process.argv[1]).bits);"""
        command = ["node", "--input-type=module", "-e", script, f"export SHOP_KEY={KEY}"]
        assert (float(subprocess.check_output(command)) < 3 * len(KEY)) == learn_random_strings


def test_linear_head_does_not_depend_on_key():
    def fit_head(key):
        items = insert_key(HISTORY, key, 3)
        labels = ["secret" if "KEY" in item else item.split()[0] for item in items]
        result = charrnn.train(items=items, labels=labels, valid_fraction=0, steps=1, hidden=8)
        return charrnn.load(result.model).linear.tensors

    np.testing.assert_equal(fit_head(KEY), fit_head(KEY[::-1]))


def test_word_vocabulary_omits_key():
    text = "\n".join(insert_key(PROSE.splitlines(), KEY, 3))
    result = charrnn.train(text=text, words=True, valid_fraction=0, steps=1, hidden=8)
    assert read_stored_split(result, "train").count(KEY) == 3
    assert "SHOP" in charrnn.load(result.model).tokenizer.words
    assert KEY.encode() not in Path(result.model).read_bytes()
