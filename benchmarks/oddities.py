"""`score --outliers` against mean bits and Drain3, on planted oddities. Needs drain3.

python benchmarks/oddities.py web|git|strace|strace-drift [--lines N] [--dirty] [-- TRAIN OPTIONS]
python benchmarks/oddities.py words TEXT OTHER_TEXT [--dirty] [-- TRAIN OPTIONS]

Each log is made by running the real program. A model learns the first 60% of it. The rest is the
normal lines, and the oddities are made from those, or by making the program do something new.
`words` lists the words of TEXT, and takes its foreign words from OTHER_TEXT. With --dirty, the
model learns the very lines that it then scores, of which about 2% are oddities.
"""

import argparse
import http.client
import os
import random
import re
import string
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import commands
import numpy as np
from commands import SCRATCH, show

import charrnn

ANOMALY_COUNT = 500
WORDS = sorted(set(re.findall(r"\b[a-z]{3,9}\b", " ".join(topics.values()))))
TIME = r"\d\d:\d\d:\d\d(\.\d+)?"
rng = random.Random(0)
Lines = list[str]


def generate_web_log(count: int) -> tuple[Lines, Lines]:
    """Python's http.server, on a tree of files of which some are much more popular than others."""
    site, log = SCRATCH / "site", SCRATCH / "web.log"
    directories = rng.sample(WORDS, 6)
    pages = [
        f"/{rng.choice(directories)}/{word}.{rng.choice(['html', 'css', 'js', 'png'])}"
        for word in rng.sample(WORDS, 40)
    ]
    for page in pages[:-3]:
        (site / page[1:]).parent.mkdir(parents=True, exist_ok=True)
        (site / page[1:]).write_text(page)
    words = [sys.executable, "-u", "-m", "http.server", "0", "-b", "127.0.0.1", "-d", site]
    with (
        log.open("w") as file,
        subprocess.Popen(words, stdout=-1, stderr=file, text=True) as server,
    ):
        port = int(re.search(r"port (\d+)", server.stdout.readline())[1])

        def send_request(method: str, path: str) -> None:
            connection = http.client.HTTPConnection("127.0.0.1", port)
            connection.request(method, path)
            connection.getresponse().read()
            connection.close()

        try:
            for page in rng.choices(pages, [1 / (3 + n) for n in range(len(pages))], k=count):
                user = rng.choice(["alice", "bob", "carol", "dave"])
                query = rng.choice(["", f"?user={user}", f"?user={user}&page={rng.randint(1, 9)}"])
                send_request(rng.choice(["GET"] * 9 + ["HEAD"]), page + query)
            normal = log.read_text().splitlines()
            for _ in range(ANOMALY_COUNT):
                path = f"/{rng.choice(WORDS)}{rng.choice(['.php', '/.env', '.zip', '/'])}"
                send_request(rng.choice(["GET", "POST", "PUT", "DELETE", "OPTIONS"]), path)
        finally:
            server.terminate()
    return normal, log.read_text().splitlines()[len(normal) :]


def generate_git_log(count: int) -> tuple[Lines, Lines]:
    """The trace of everyday work in a repository. The new wording is that of other commands."""
    directory, log = SCRATCH / "repository", SCRATCH / "git.log"
    directory.mkdir()
    names = [f"{word}.py" for word in rng.sample(WORDS, 12)]
    identity = {
        f"GIT_{role}_{x}": "a" for role in ("AUTHOR", "COMMITTER") for x in ("NAME", "EMAIL")
    }
    env = os.environ | identity | {"GIT_TRACE2": str(log), "GIT_CONFIG_GLOBAL": os.devnull}

    def run(words: str) -> None:
        subprocess.run(["git", *words.split()], cwd=directory, env=env, capture_output=True)

    run("init")
    log.write_text("")
    while len(log.read_text().splitlines()) < count:
        name = rng.choice(names)
        (directory / name).write_text(rng.choice(WORDS))
        run(rng.choice([f"diff {name}", "status --short", f"log -n {rng.randint(1, 5)}"]))
        run(f"add {name}")
        run(f"commit -m {rng.choice(['fix', 'update', 'tidy'])}")
    normal = log.read_text().splitlines()
    for _ in range(12):
        for verb in ("checkout", "merge", "rebase", "rm", "tag -d", "show", "branch -D", "revert"):
            run(f"{verb} {rng.choice(WORDS)}")
    return normal, log.read_text().splitlines()[len(normal) :]


def generate_strace_log(count: int) -> tuple[Lines, Lines]:
    """The system calls of a few small tools. The new wording is that of other tools."""
    log = SCRATCH / "strace.log"
    names = [f"{word}.txt" for word in rng.sample(WORDS, 8)]
    for name in names:
        (SCRATCH / name).write_text("\n".join(rng.sample(WORDS, 3)) + "\n")

    def run(words: str) -> Lines:
        words = ["strace", "-tt", "-o", log, *words.split()]
        subprocess.run(words, cwd=SCRATCH, env={"PATH": os.defpath}, capture_output=True)
        return log.read_text().splitlines()

    normal = []
    while len(normal) < count:
        normal += run(f"{rng.choice(['cat', 'wc -l', 'sort', 'head -n 1'])} {rng.choice(names)}")
    others = ["id", "uname -a", "df .", "mkdir new", "rmdir new", "ls -l", "date", "rm absent"]
    return normal, [line for words in others for line in run(words)]


STRACE_MASKS = [TIME, r"0x[0-9a-f]{6,}", r"= \d{4,}$", r'getrandom\(".*"']
LOGS = {
    "web": (generate_web_log, [r"\[.*?\]"]),
    "git": (generate_git_log, [TIME, r"elapsed:[\d.]+", r"pid:\d+", r"/tmp\w+"]),
    "strace": (generate_strace_log, [*STRACE_MASKS, r"(?<=sysinfo\().*"]),
    "strace-drift": (
        generate_strace_log,
        STRACE_MASKS,
    ),  # the uptime and the free memory are not masked
}


def mutate_lines(lines: Lines, masks: Lines, part: str, other: Callable[[str], str]) -> Lines:
    """Lines in which one part that is not masked has been replaced by another."""
    anomalies = []
    while len(anomalies) < 2 * ANOMALY_COUNT:
        line = rng.choice(lines)
        hidden = re.sub("|".join(masks), lambda match: "\0" * len(match[0]), line)
        if positions := [match.span() for match in re.finditer(part, hidden)]:
            start, end = rng.choice(positions)
            anomalies.append(line[:start] + other(line[start:end]) + line[end:])
    return anomalies


def draw_word(word: str) -> str:
    return rng.choice(WORDS).upper() if word.isupper() else rng.choice(WORDS)


def draw_number(number: str) -> str:
    return str(rng.randrange(10 ** (len(number) - 1), 10 ** len(number)))


def fit_drain(train: Lines, masks: Lines) -> Callable[[Lines], np.ndarray]:
    """Whether each line fits no template, and so would add a template or change one."""
    from drain3 import TemplateMiner
    from drain3.masking import MaskingInstruction
    from drain3.template_miner_config import TemplateMinerConfig

    config = TemplateMinerConfig()
    config.masking_instructions = [MaskingInstruction(mask, "MASK") for mask in masks]
    miner = TemplateMiner(config=config)
    for line in train:
        miner.add_log_message(line)
    return lambda lines: np.array([miner.match(x, "fallback") is None for x in lines])


def filter_unseen(kinds: dict[str, Lines], normal: Lines, masks: Lines) -> dict[str, Lines]:
    """A change may by chance give a normal line."""

    def apply_masks(line: str) -> str:
        return re.sub("|".join(masks), "", line)

    known = {*map(apply_masks, normal)}
    return {
        k: [x for x in group if apply_masks(x) not in known][:ANOMALY_COUNT]
        for k, group in kinds.items()
    }


def compare(
    train: Lines, normal: Lines, kinds: dict[str, Lines], options: Sequence[str], masks: Lines
) -> None:
    (SCRATCH / "train.txt").write_text("\n".join(train) + "\n", encoding="utf-8")
    options = [*options, *(word for mask in masks for word in ("--mask", mask))]
    model = commands.train(SCRATCH / "train.txt", *options).model
    scores = {k: charrnn.score(model, lines) for k, lines in {"normal": normal, **kinds}.items()}

    def report(method: str, flags: dict[str, np.ndarray]) -> None:
        show(method, "; ".join(f"{kind} {np.mean(x):.1%}" for kind, x in flags.items()))

    show("Lines", f"train {len(train)}; " + "; ".join(f"{k} {len(x)}" for k, x in scores.items()))
    report("--outliers", {k: [x.percentile >= 99 for x in group] for k, group in scores.items()})
    for key in ("percentile", "bpc"):
        values = {k: np.array([getattr(x, key) for x in group]) for k, group in scores.items()}
        limit = np.quantile(values["normal"], 0.99, method="higher")
        # No percentile is above 100, so lines that tie with the limit there count as flagged.
        limit = min(limit, 99.999) if key == "percentile" else limit + 1e-4
        report(f"{key}, at 1% false alarms", {k: x > limit for k, x in values.items()})
    if masks:
        is_new = fit_drain(train, masks)
        report("Drain3", {k: is_new([x.text for x in group]) for k, group in scores.items()})


def build_log_data(name: str, count: int) -> tuple[Lines, Lines, dict[str, Lines]]:
    make, masks = LOGS[name]
    lines, new = make(count)
    train, normal = lines[: len(lines) * 6 // 10], lines[len(lines) * 6 // 10 :]
    kinds = {
        "new wording": rng.sample(new, len(new)),
        "changed word": mutate_lines(normal, masks, r"\b[A-Za-z]{3,}\b", draw_word),
        "changed value": mutate_lines(normal, masks, r"\b\d+\b", draw_number),
    }
    return train, normal, kinds


def build_word_data(text: Path, other: Path) -> tuple[Lines, Lines, dict[str, Lines]]:
    group, foreign = (
        sorted(set(re.findall(r"\b[a-z]{3,}\b", x.read_text("utf-8-sig")))) for x in (text, other)
    )
    rng.shuffle(group)
    train, normal = group[: len(group) * 6 // 10], group[len(group) * 6 // 10 :]

    def replace_one_character(symbols: str) -> Lines:
        positions = [
            (word, rng.randrange(len(word))) for word in rng.sample(normal, 2 * ANOMALY_COUNT)
        ]
        return [word[:index] + rng.choice(symbols) + word[index + 1 :] for word, index in positions]

    letters = string.ascii_lowercase
    kinds = {
        "random letters": [
            "".join(rng.choices(letters, k=len(x))) for x in normal[: 2 * ANOMALY_COUNT]
        ],
        "foreign word": rng.sample(foreign, 2 * ANOMALY_COUNT),
        "changed letter": replace_one_character(letters),
        "stray symbol": replace_one_character(string.digits + string.ascii_uppercase + "#_?"),
    }
    return train, normal, kinds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=[*LOGS, "words"])
    parser.add_argument("texts", nargs="*", type=Path)
    parser.add_argument("--lines", type=int, default=10_000, help="the size of a log")
    parser.add_argument("--dirty", action="store_true", help="learn the oddities too")
    boundary = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments, options = (
        parser.parse_args(sys.argv[1:boundary]),
        sys.argv[boundary + 1 :] or ["--lines"],
    )
    is_log = arguments.job in LOGS
    train, normal, kinds = (
        build_log_data(arguments.job, arguments.lines)
        if is_log
        else build_word_data(*arguments.texts)
    )
    masks = LOGS[arguments.job][1] if is_log else []
    kinds = filter_unseen(kinds, train + normal, masks)
    if arguments.dirty:
        normal = train + normal
        kinds = {k: group[: len(normal) // 50 // len(kinds)] for k, group in kinds.items()}
        train = [*normal, *(x for group in kinds.values() for x in group)]
        rng.shuffle(train)
    compare(train, normal, kinds, options, masks)


if __name__ == "__main__":
    main()
