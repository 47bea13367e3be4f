"""Times each feature through the command line, Python and JavaScript. Run nothing else meanwhile.

python benchmarks/inference.py TEXT [--fill MODEL] [--classify MODEL FILE] [--translate MODEL FILE]

TEXT has 200,000 characters or more, and each FILE has one input a line. A command's time is that of
the whole process. A call's time is that of a loaded model. Each is the shortest of three.
"""

import argparse
import json
import os
import shutil
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import commands
import numpy as np
from commands import SCRATCH, show

import charrnn

REPEATS, TEXT_LENGTH, PROMPT_LENGTH, ROW_COUNT = 3, 200_000, 60_000, 2000
NODE_SCRIPT = """
const {{ default: model }} = await import({module});
const inputs = JSON.parse((await import("node:fs")).readFileSync(0, "utf8"));
const times = [];
for (let repeat = 0; repeat < {repeats}; repeat++) {{
  model.predict("?".repeat(repeat)); // replaces the cached prompt
  const startTime = performance.now();
  for (const input of inputs) model.{method}(input);
  times.push(performance.now() - startTime);
}}
console.log(Math.min(...times) / 1000);
"""


class Job(NamedTuple):
    name: str
    arguments: list[object]
    call: Callable[[], object]
    javascript: tuple[str, list[object]] | None = None
    """A method of the module, and the argument of each call to it."""


def write_input(text: str) -> Path:
    (path := SCRATCH / f"input-{hash(text)}.txt").write_text(text, "utf-8")
    return path


def list_sampling_jobs(model: charrnn.Model, text: str) -> Iterator[Job]:
    for name, options in {
        "default": {},
        "200 plain": {"length": 200, "temperature": 0.8},
        "10,000": {"length": 10_000},
        "10,000 plain": {"length": 10_000, "temperature": 0.8},
        "200 of 200 plain": {"length": 200, "temperature": 0.8, "count": 200},
    }.items():
        arguments = [f"--{key}={value}" for key, value in options.items()]
        call = partial(charrnn.samples, model, rng_seed=0, **options)
        count = options.pop("count", 1)
        yield Job(
            f"sample, {name}",
            ["sample", "--rng-seed=0", *arguments],
            call,
            ("sample", [options] * count),
        )
    prompt = text[:PROMPT_LENGTH]
    yield Job(
        f"sample 20 after {PROMPT_LENGTH:,}",
        ["sample", "-l", 20, "--seed-file", write_input(prompt)],
        partial(charrnn.sample, model, prompt, length=20),
        ("sample", [{"seed": prompt, "length": 20}]),
    )


def call_with_rows(command: str, model: charrnn.Model, rows: list[str], path: Path) -> object:
    """`predict` and `fill` take one text, and have separate functions for a file."""
    if not (read_file := getattr(charrnn, f"{command}_lines", None)):
        return getattr(charrnn, command)(model, rows)
    return (
        list(read_file(model, path)) if len(rows) > 1 else getattr(charrnn, command)(model, *rows)
    )


def list_row_jobs(command: str, model: charrnn.Model, rows: list[str]) -> Iterator[Job]:
    for inputs in (rows[:1], rows[:ROW_COUNT]):
        path = write_input("\n".join(inputs))
        call = partial(call_with_rows, command, model, inputs, path)
        javascript = (command, [*inputs]) if command in ("score", "predict") else None
        yield Job(f"{command} {len(inputs):,} rows", [command, path], call, javascript)


def list_model_jobs(model: charrnn.Model, text: str) -> Iterator[Job]:
    for length in (2000, TEXT_LENGTH):
        call = partial(charrnn.evaluate, model, text=text[:length])
        yield Job(f"evaluate {length:,}", ["evaluate", write_input(text[:length])], call)
    yield Job("info", ["info"], partial(charrnn.info, model))
    for command, name in (("export", "x.onnx"), ("export", "x.mjs"), ("report", "report.html")):
        call = partial(getattr(charrnn, command), model, SCRATCH / name, force=True)
        yield Job(f"{command} {name}", [command, "-o", SCRATCH / name, "--force"], call)


def time_job(job: Job, model: charrnn.Model, module: Path) -> None:
    command, *arguments = job.arguments
    reads_stdin = command in ("predict", "fill")  # their argument is a text, not a file
    stdin_text = Path(str(arguments.pop())).read_text("utf-8") if reads_stdin else ""
    run = partial(
        commands.run_charrnn, command, *arguments, "-q", "-m", model.path, input=stdin_text
    )
    times = {
        "command": min(run()[0] for _ in range(REPEATS)),
        "Python": min(timeit.repeat(job.call, number=1, repeat=REPEATS)),
    }
    if job.javascript and shutil.which("node"):
        method, inputs = job.javascript
        repeats = REPEATS if times["Python"] < 0.5 else 1
        script = NODE_SCRIPT.format(
            module=json.dumps(module.as_uri()), repeats=repeats, method=method
        )
        node = ("node", "--input-type=module", "-e", script)
        times["Node"] = float(commands.run_process(*node, input=json.dumps(inputs))[1])
    show(job.name, "; ".join(f"{name} {seconds:.3g} s" for name, seconds in times.items()))


def measure_int8_error(lines: list[str], model: charrnn.Model) -> None:
    (float32_loss, float32_bpc), (int8_loss, int8_bpc) = (
        (
            charrnn.evaluate(model, text="\n".join(lines[:ROW_COUNT]), precision=precision).loss,
            np.array([x.bpc for x in charrnn.score(model, lines[:ROW_COUNT], precision=precision)]),
        )
        for precision in ("float32", "int8")
    )
    errors = abs(int8_bpc - float32_bpc)
    show(
        "int8",
        f"loss {int8_loss - float32_loss:+.5f}; a line's bpc {errors.mean():.4f},"
        f" at most {errors.max():.4f}",
    )


def time_page(model: charrnn.Model) -> None:
    from playwright.sync_api import sync_playwright

    path = charrnn.export(model, SCRATCH / "model.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--disable-gpu", "--disable-quic", "--disable-background-networking"],
            chromium_sandbox=os.geteuid() != 0,
        ).new_page()
        page.wait_for_timeout(2000)  # the browser is still starting
        start_time = time.perf_counter()
        page.goto(path.as_uri())
        page.wait_for_selector("#candidates button")
        ready = time.perf_counter() - start_time
        page.fill("#length", "2000")
        start_time = time.perf_counter()
        page.click("#write")
        page.get_by_text("Done.").wait_for()
        speed = 2000 / (time.perf_counter() - start_time)
    size = path.stat().st_size / model.path.stat().st_size
    show(
        "the exported page",
        f"ready in {ready:.2f} s, {speed:,.0f} characters a second, {size:.2f}x the file",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="demo")
    parser.add_argument("--fill", metavar="MODEL", help="a bidirectional model")
    for command in ("classify", "translate"):
        parser.add_argument(f"--{command}", nargs=2, metavar=("MODEL", "FILE"))
    parser.add_argument("--only", default="", help="the start of the jobs' names")
    arguments = parser.parse_args()
    text = arguments.text.read_text("utf-8-sig")
    lines = [line for line in text.splitlines() if len(line) >= 50]
    model = charrnn.load(arguments.model)
    module = charrnn.export(model, SCRATCH / "model.mjs")
    groups = [
        (model, list_sampling_jobs(model, text)),
        (model, list_row_jobs("score", model, lines)),
        (model, list_row_jobs("predict", model, [line[:30] for line in lines])),
        (model, list_model_jobs(model, text)),
    ]
    if arguments.fill:
        rows = [f"{line[:10]}_{line[11:30]}__{line[32:]}" for line in lines]
        groups.append((other := charrnn.load(arguments.fill), list_row_jobs("fill", other, rows)))
    for command in ("classify", "translate"):
        if paths := getattr(arguments, command):
            other, rows = charrnn.load(paths[0]), Path(paths[1]).read_text("utf-8").splitlines()
            groups.append((other, list_row_jobs(command, other, rows)))
    for job_model, jobs in groups:
        for job in jobs:
            if job.name.startswith(arguments.only):
                time_job(job, job_model, module)
    if "int8".startswith(arguments.only):
        measure_int8_error(lines, model)
    if "page".startswith(arguments.only):
        time_page(model)


if __name__ == "__main__":
    main()
