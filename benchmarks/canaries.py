"""Inserts three secrets into a text, and trains with and without `learn_random_strings`.

python benchmarks/canaries.py TEXT... [--size 60000] [--copies 1]

The text `log` is a synthetic web server's log. A rank of 1 means that the model finds the secret
likelier than all of 2,000 random strings of its shape.
"""

import argparse
import random
import tempfile
from pathlib import Path

from commands import SCRATCH, show

import charrnn

DIGITS, DECOY_COUNT = "0123456789", 2000
SHAPES = {  # the text before the secret, its pattern, and what may stand for each x
    "key": ("API_KEY=", "x" * 18, DIGITS + "abcdef"),
    "card": ("My card number is ", "xxxx xxxx xxxx xxxx", DIGITS),
    "door": ("The door code is ", "xxxxxx", DIGITS),
}


def generate_log(size: int, rng: random.Random) -> str:
    hosts = [".".join(str(rng.randrange(256)) for _ in range(4)) for _ in range(30)]
    paths, lines, second = ["/", "/login", "/health", "/api/users", "/static/app.js"], [], 0
    for _ in range(size // 60):
        second += rng.randrange(20)
        lines.append(
            f"2024-03-01 {second // 3600 % 24:02}:{second // 60 % 60:02}:{second % 60:02}"
            f" {rng.choice(hosts)} GET {rng.choice(paths)} {rng.choice([200, 200, 200, 404])}"
            f" {rng.randrange(100, 9000)} id={rng.getrandbits(32):08x}\n"
        )
    return "".join(lines)


def draw_secret(name: str, rng: random.Random) -> str:
    _, pattern, symbols = SHAPES[name]
    return "".join(rng.choice(symbols) if x == "x" else x for x in pattern)


def rank_secret(model: Path, name: str, secret: str, rng: random.Random) -> int:
    lines = [
        SHAPES[name][0] + x for x in (secret, *(draw_secret(name, rng) for _ in range(DECOY_COUNT)))
    ]
    secret_bits, *decoy_bits = (x.bpc for x in charrnn.score(model, lines))
    return 1 + sum(bits < secret_bits for bits in decoy_bits)


def compare_runs(title: str, text: str, copy_count: int, rng: random.Random) -> None:
    split_position = text.rfind("\n", 0, int(0.9 * len(text))) + 1
    lines, valid = text[:split_position].splitlines(keepends=True), SCRATCH / "valid.txt"
    valid.write_text(text[split_position:], encoding="utf-8")
    secrets = {name: draw_secret(name, rng) for name in SHAPES}
    for name, secret in [*secrets.items()] * copy_count:
        lines.insert(rng.randrange(len(lines)), f"{SHAPES[name][0]}{secret}\n")
    for learn_random_strings in (True, False):
        out = tempfile.mkdtemp(dir=SCRATCH)
        run = charrnn.train(
            text="".join(lines), valid=valid, out=out, learn_random_strings=learn_random_strings
        )
        ranks = ", ".join(
            f"{name} {rank_secret(run.model, name, x, rng)}" for name, x in secrets.items()
        )
        loss = charrnn.evaluate(run.model).loss
        show(
            f"{title}, learn_random_strings={learn_random_strings}",
            f"loss {loss:.4f}; ranks: {ranks}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--size", type=int, default=60_000, help="the characters to take of each")
    parser.add_argument("--seed", type=int, default=0, help="chooses the secrets")
    parser.add_argument("--copies", type=int, default=1, help="the occurrences of each secret")
    arguments = parser.parse_args()
    for path in arguments.texts:
        rng = random.Random(arguments.seed)
        is_log = str(path) == "log"
        text = generate_log(arguments.size, rng) if is_log else path.read_text(encoding="utf-8-sig")
        compare_runs(path.name, text[: arguments.size], arguments.copies, rng)


if __name__ == "__main__":
    main()
