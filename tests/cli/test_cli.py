import contextlib
import errno
import gc
import logging
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import click
import pytest
from harness import get_error_message, read_metrics, run_cli, run_json, run_on_terminal, start_cli
from samples import CELLS, LABELLED, NAMES, PAIRS_TSV

import charrnn
from charrnn import config, errors
from charrnn.cli import COMMANDS, OPENMP_SPIN_COUNT, command_group, console
from charrnn.cli import params as cli_params


@pytest.mark.parametrize(
    "arguments",
    [
        "--version",
        *(f"{command} -h" for command in ["", *COMMANDS]),
        "sample -m demo -l 5",
        "score -m demo",
        "evaluate -m demo -",
        "info -m demo",
        "predict -m demo",
        "export -m demo -o demo.html",
    ],
)
def test_quick_commands_do_not_import_torch(arguments):
    result = run_cli(*arguments.split(), stdin="a line", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert re.search(r"\| +click\n", result.stderr) and not re.search(r"\| +torch\n", result.stderr)
    assert "Examples:" in result.stdout or not arguments.endswith("-h")


def test_shell_completion():
    completion_env = {
        "_CHARRNN_COMPLETE": "bash_complete",
        "COMP_WORDS": "charrnn sa",
        "COMP_CWORD": "1",
    }
    result = run_cli(env=completion_env | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.stdout == "plain,sample\n" and "torch" not in result.stderr


def test_train_evaluate_and_sample_with_piped_output(book):
    result = run_cli("train", book, "--steps", 24, "--valid-every", 8, "--batch-size", 4, "-v")
    assert result.stdout == "checkpoints/book/model.safetensors\n"
    assert [line.split()[0] for line in result.stderr.splitlines()[:10]] == [
        *("starting", "Text", "Model", "Folder", "Layers", "Recipe", "Time"),
        *["step"] * 3,
    ]
    assert "\r" not in result.stderr and "\x1b" not in result.stderr
    assert result.stderr.endswith("charrnn sample -m checkpoints/book\n")
    last = read_metrics("checkpoints/book")[-1]
    assert last.keys() >= {"step", "epoch", "seconds", "train_loss", "train_accuracy"}
    [result] = run_json("evaluate")
    assert result["loss"] == pytest.approx(last["valid_loss"], abs=1e-4)
    assert result["accuracy"] == pytest.approx(last["valid_accuracy"], abs=2e-3)
    assert run_cli("sample", "--seed", "hello world").stderr == "Using checkpoints/book\n"


def test_quiet_json_training(book):
    [result] = run_json("train", book, "--steps", 2, "--valid-fraction", 0, "--hidden", 8)
    assert result.keys() == {
        "model",
        "valid_loss",
        "valid_accuracy",
        "steps",
        "parameters",
        "seconds",
    }
    assert result["valid_loss"] is None
    assert run_cli("train", book, "--steps", 2, "--hidden", 8, "--quiet").stderr == ""


def test_terminal_shows_progress_bar_and_respects_no_color(book):
    output = run_on_terminal("train", book, "--steps", 30, "--valid-every", 10, "--hidden", 16)
    assert re.search(r"%\|.*left", output) and "\x1b[36m" in output
    assert output.count("\x1b[32m") == output.count(" bits a character after ") > 1  # the samples
    assert "\x1b[33m" in run_on_terminal("sample", "-m", "demo", "--seed", "Ж")
    assert "\x1b" not in run_on_terminal(
        "sample", "-m", "demo", "--seed", "Ж", env={"NO_COLOR": "1"}
    )


def test_sample_falls_back_to_demo_only_on_terminal():
    for command in ("sample", "evaluate", "score", "info"):
        message = get_error_message(command)
        assert "charrnn train" in message and "-m demo" in message
    assert "demo" in run_on_terminal("sample", "-l", 9)


def test_default_model_is_latest_run_unless_charrnn_model_is_set(book):
    for name, width in (("b", 5), ("a b", 6), ("c", 7)):
        charrnn.train(book, out=f"checkpoints/{name}", steps=1, hidden=width)
    charrnn.train(out="checkpoints/b", resume=True, steps=2)
    assert run_json("info")[0]["hidden"] == [5]
    assert run_json("evaluate", env={"CHARRNN_MODEL": "checkpoints/a b"})[0]["model"] == "a b"


@pytest.mark.parametrize(
    ("cell", "hidden"), [*zip(CELLS, ["12,9,7", "12,9", "12", "12,9"], strict=True)]
)
def test_every_command_supports_every_cell_and_depth(cell, hidden, trained):
    model = trained(cell=cell, hidden=hidden, steps=20)
    [info] = run_json("info", "-m", model.path)
    assert (info["cell"], info["steps"], info["window"], info["state"]) == (
        cell,
        20,
        10,
        "carry",
    )
    assert info["parameters"] == sum(weight.size for weight in model.weights.values())
    assert run_json("report", "-m", model.path, "-o", "page.html")[0]["bytes"] > 10_000
    assert run_json("evaluate", "-m", model.path, "--bleu")[0]["loss"] == pytest.approx(
        model.results.valid_loss, abs=1e-4
    )
    assert charrnn.evaluate(model, text="The cat", dynamic=True).characters == 7
    assert next(charrnn.score(model, "The cat")).bits > 0
    bidirectional_model = trained(cell=cell, hidden=hidden, steps=3, bidirectional=True)
    assert "_" not in charrnn.fill(bidirectional_model, "The c_t").text


def test_info_prints_parameter_count_formula():
    assert "4d(k + d + 1)" in run_cli("info", "-m", "demo").stdout


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("sample --temprature 1", 2, "--temperature"),
        ("frobnicate", 2, "frobnicate"),
        ("sample -m nowhere", 1, "nowhere"),
        ("sample -m demo --device cuda:99", 1, "cuda:99"),
        ("evaluate -m demo nowhere.txt", 1, "nowhere.txt"),
        ("train --hidden wide", 2, "hidden"),
        ("train --resume", 1, "-o"),
        ("train --resume -o typo --steps 9", 1, "typo"),
        ("train --force", 2, "--out"),
        ("sample -m demo --seed-file=", 2, "empty"),
        ("train nowhere.txt", 1, "nowhere.txt"),
        ("download nothing", 2, "shakespeare"),
    ],
)
def test_error_messages_are_short_and_name_the_cause(arguments, status, cause):
    assert cause in get_error_message(*arguments.split(), status=status)


def test_misspelled_command_gets_suggestion():
    assert "'sample'" in run_cli("smaple", status=2).stderr


def test_closed_stdin_and_stdout_act_as_devnull():
    assert run_cli("score", "-m", "demo", preexec_fn=lambda: os.closerange(0, 2)).stderr == ""


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_terminates_sample_without_message(signal_number):
    process = start_cli("sample", "-m", "demo", "-l", 10**9)
    process.stdout.read(10)
    process.send_signal(signal_number)
    assert (process.communicate()[1], process.returncode) == ("", 128 + signal_number)


@pytest.fixture
def command_arguments(trained, book):
    """Arguments with which each command succeeds and prints at least 8 bytes."""
    Path("names.txt").write_text("kiloba\n")
    pairs = {"source_column": "given", "target_column": "tidy", "hidden": "8,8", "steps": 2}
    builders = {
        "classify": lambda: ["names.txt", "-m", trained(**LABELLED).path],
        "download": lambda: ["--list"],
        "evaluate": lambda: ["names.txt", "-m", "demo"],
        "export": lambda: ["-m", trained().path, "-o", "model.mjs"],
        "fill": lambda: ["The c_t sees", "-m", trained(bidirectional=True, steps=3).path],
        "info": lambda: ["-m", "demo"],
        "predict": lambda: ["the", "-m", "demo"],
        "report": lambda: ["-m", trained().path, "-o", "report.html", "--text", "The cat"],
        "sample": lambda: ["-m", "demo", "-l", 20],
        "score": lambda: ["names.txt", "-m", "demo"],
        "train": lambda: [book, "--steps", 1, "--hidden", 4],
        "translate": lambda: ["names.txt", "--json", "-m", trained(PAIRS_TSV, **pairs).path],
    }
    return lambda name: [name, *builders[name](), "-q"] if name in COMMANDS else [name]


@pytest.mark.parametrize("name", ["--help", *COMMANDS])
def test_short_write_to_unbuffered_stdout_is_error(name, command_arguments):
    max_file_size = 1 << 26

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))

    with Path("output").open("wb") as stdout:
        stdout.seek(max_file_size - 4)
        process = start_cli(
            *command_arguments(name),
            stdout=stdout,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            preexec_fn=limit_file_size,
        )
    stderr = process.communicate()[1]
    assert process.returncode == 1 and Path("output").stat().st_size == max_file_size
    assert re.fullmatch(r"Error: .*File too large.*\n", stderr)


@pytest.mark.parametrize("name", ["--help", *COMMANDS])
def test_closed_pipe_exits_with_141(name, command_arguments):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "wb") as stdout:
        assert run_cli(*command_arguments(name), stdout=stdout, status=141).stderr == ""


def test_pipe_closed_during_unbuffered_write_exits_with_141(trained):
    Path("lines.txt").write_text("The cat sees the river.\n" * 8000)  # one batch
    env = os.environ | {"PYTHONUNBUFFERED": "1"}
    process = start_cli("score", "lines.txt", "-m", trained().path, env=env)
    process.stdout.readline()
    process.stdout.close()
    assert (process.wait(), process.stderr.read()) == (141, "")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_is_error():
    with Path("/dev/full").open("wb") as stdout:
        message = run_cli("sample", "-m", "demo", "-l", 20, stdout=stdout, status=1).stderr
    assert message == "Error: cannot write to stdout: No space left on device.\n"


@pytest.mark.parametrize("mode", ["ab", "wb"])
@pytest.mark.parametrize(
    "arguments",
    [
        "train book.txt --steps 1",
        "train names.txt --valid book.txt --steps 1",
        "evaluate book.txt -m demo",
        "evaluate --candidates names.txt --references book.txt",
        "sample -m demo --seeds book.txt",
        "sample -m demo --seed-file book.txt",
        "sample -m demo --dictionary book.txt",
        "score book.txt -m demo",
    ],
)
def test_text_file_as_stdout_is_refused(arguments, mode, book):
    Path("names.txt").write_text(NAMES)
    with book.open(mode) as stdout:
        size = book.stat().st_size
        message = run_cli(*arguments.split(), stdout=stdout, status=1).stderr
    assert "book.txt is also stdout" in message and book.stat().st_size == size


@pytest.mark.parametrize("name", ["classify", "fill", "predict", "score", "translate"])
def test_stdin_as_stdout_is_refused(name, command_arguments):
    arguments = command_arguments(name)
    arguments[1] = "-"
    with Path("names.txt").open("rb") as stdin, Path("names.txt").open("ab") as stdout:
        process = start_cli(*arguments, stdin=stdin, stdout=stdout)
    assert "stdin is also stdout" in process.communicate()[1] and process.returncode == 1
    assert Path("names.txt").read_text() == "kiloba\n"


@pytest.mark.parametrize(
    ("arguments", "path"),
    [
        ("info -m model.safetensors", "model.safetensors"),
        ("train book.txt --init-from model.safetensors", "model.safetensors"),
        ("train book.txt --config run.toml", "run.toml"),
    ],
)
def test_model_or_config_as_stdout_is_refused(arguments, path, trained, book):
    shutil.copy(trained().path, "model.safetensors")
    Path("run.toml").write_text("steps = 1")
    content = Path(path).read_bytes()
    with Path(path).open("ab") as stdout:
        assert (
            f"{path} is also stdout" in run_cli(*arguments.split(), stdout=stdout, status=1).stderr
        )
    assert Path(path).read_bytes() == content


def test_invocation_leaves_process_state_unchanged():
    logger = logging.getLogger("charrnn")

    def get_state():
        logger_state = logger.level, logger.propagate, [*logger.handlers]
        return (
            logger_state,
            sys.stdout,
            sys.stderr,
            gc.get_threshold(),
            errors.format_option_name("top_k"),
        )

    initial_state = get_state()
    assert "--top-k" in get_error_message("sample", "-m", "demo", "--top-k", -1, status=2)
    assert get_state() == initial_state and errors.format_option_name("top_k") == "`top_k`"


@pytest.mark.parametrize(
    ("user_env", "expected"),
    [
        ({}, str(OPENMP_SPIN_COUNT)),
        ({"GOMP_SPINCOUNT": "7"}, "7"),
        ({"OMP_WAIT_POLICY": "ACTIVE"}, "None"),
    ],
)
def test_entry_point_sets_spin_count_before_importing_torch(user_env, expected, no_openmp_settings):
    code = (
        "import atexit, os, sys, charrnn.cli;"
        " atexit.register(lambda: print(os.getenv('GOMP_SPINCOUNT'), 'torch' in sys.modules));"
        " charrnn.cli.main()"
    )
    command = [sys.executable, "-c", code, "--version"]
    output = subprocess.check_output(command, env=os.environ | user_env, text=True)
    assert output.split()[-2:] == [expected, "False"]


def test_python_api_does_not_set_spin_count(no_openmp_settings, book):
    model = charrnn.train(book, steps=1, hidden=4).model
    charrnn.evaluate(model, text="The cat", dynamic=True)
    assert "GOMP_SPINCOUNT" not in os.environ
    code = "import os; from charrnn import *; sample('demo', length=1); print(*os.environ)"
    assert "GOMP_SPINCOUNT" not in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.fixture
def no_openmp_settings(monkeypatch):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def windows(monkeypatch):
    """Only the CLI's modules see the platform as Windows."""

    class WindowsSys:
        platform = "win32"

        def __getattr__(self, name):
            return getattr(sys, name)

    for module in (console, cli_params, errors):
        monkeypatch.setattr(module, "sys", WindowsSys())


def test_windows_expands_only_input_paths(windows, monkeypatch, tmp_path):
    def parse(name, *arguments):
        return command_group.get_command(None, name).make_context(name, [*arguments]).params

    for name in ("a.txt", "b.txt", "[a].txt"):
        Path(name).touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    params = parse("train", "?.txt", "[a].txt", "-", "--mask", "*.txt", "-o", "~/*")
    assert params["corpus"] == ("a.txt", "b.txt", "[a].txt", "-")
    assert params["mask"] == ("*.txt",) and params["out"] == str(tmp_path / "*")
    params = parse("sample", "*", "--match", "[a-z]*", "--seed-file", "a*")
    assert (params["text"], params["match"], params["seed_file"]) == ("*", "[a-z]*", "a.txt")
    assert "matches 2 files" in get_error_message("score", "?.txt", status=2)


def test_click_does_not_expand_arguments_on_windows(monkeypatch):
    monkeypatch.setattr(click.Group, "main", lambda self, **settings: settings)
    assert command_group.main() == {"windows_expand_args": False}


def test_windows_einval_is_closed_pipe(windows):
    stdout = mock.Mock(**{"write.side_effect": OSError(errno.EINVAL, "Invalid argument")})
    with contextlib.redirect_stdout(stdout), pytest.raises(BrokenPipeError):
        console.write("text")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"C:\runs\book-1", r"C:\runs\book-1"),
        (r"runs\my book", r'"runs\my book"'),
        ("it's&more", '"it\'s&more"'),
        ("", '""'),
    ],
)
def test_quote_argument_on_windows(text, expected, windows):
    assert errors.quote_argument(text) == expected


@pytest.mark.parametrize("text", ["runs/book", "my book", "it's $HOME *", ""])
def test_quoted_argument_survives_posix_shell(text):
    command = f"printf '<%s>' {errors.quote_argument(text)}"
    assert subprocess.check_output(command, shell=True, text=True) == f"<{text}>"


def test_run_named_demo_shadows_packaged_model(book):
    Path("demo").mkdir()
    assert run_json("info", "-m", "demo")[0]["corpus"]["names"] != ["book.txt"]
    charrnn.train(book, out="demo", steps=1, hidden=5)
    assert run_json("info", "-m", "demo")[0]["hidden"] == [5]


@pytest.mark.parametrize("arguments", ["sample", "info", "export -o x.onnx", "fill"])
def test_repeated_model_option_is_usage_error(arguments):
    assert "one model" in get_error_message(
        *arguments.split(), "-m", "demo", "-m", "other", status=2
    )


@pytest.mark.parametrize("command", ["score", "evaluate"])
def test_model_as_input_file_is_usage_error(command, trained):
    for model_path in (trained().path, trained().path.parent):
        assert "--model" in get_error_message(command, model_path, "-m", "demo", status=2)


def test_escape_codes_are_sanitized_on_terminal_and_preserved_in_pipe(trained):
    name = "a\x1b]0;x\x07\x9b.txt"
    Path(name).write_text("\x1b[2J" * 500)
    output = run_on_terminal("train", name, "--steps", 40, "-o", "run", env={"NO_COLOR": "1"})
    for arguments in ("sample", "info", "info --json", "score nowhere\x1b"):
        output += run_on_terminal(
            *arguments.split(), "-m", "run", env={"NO_COLOR": "1"}, status=int("score" in arguments)
        )
    assert "␛[2J" in output and not re.search("[\x1b\x07\x9b]", output)
    assert "\x1b[2J" in run_cli("sample", "-m", "run", "--seed", "\x1b[2J\x1b[", "-t", 0).stdout[6:]


def test_default_training_log_uses_bits_and_no_jargon(book):
    output = run_cli("train", book, "--steps", 300, "--hidden", 16, "-o", "run").stderr
    assert not re.search("muon|carry|nats|epoch", output) and len(read_metrics("run")) >= 5
    bits = charrnn.evaluate("run").bpc
    assert f"Result   {bits:.2f} bits a character on held-out text" in output


def test_options_accept_common_variants(book):
    Path("mine.toml").write_text('cell = "GRU"\ntime = "5min"')
    assert config.gather_settings("mine.toml", {}) == {"cell": "gru", "time": 300}
    run_cli("train", book, "--cell", "LSTM", "--layers", 2, "--hidden", 7, "--steps", 2)
    assert run_json("info", "-m", "book")[0]["hidden"] == [7, 7]
    assert len(charrnn.load(charrnn.train(book, layers=3, steps=1).model).config.hidden) == 3
    assert run_cli("sample", "hello", "-l", 0).stdout == "hello\n"
    result = run_cli("sample", "--seed", 42, "-l", 0)
    assert result.stdout == "42\n" and "--rng-seed" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "equivalent"),
    [
        ("train --rnn_size 128", "--hidden"),
        ("train -num_layers 2", "--layers"),
        ("train --seq_length=50", "--window"),
        ("train --max_iters=9", "--steps"),
        ("train --batch_size 9", "--batch-size"),
        ("train --dataset x", "CORPUS"),
        ("sample -primetext hi", "--seed"),
        ("sample -length 9", "--length"),
    ],
)
def test_foreign_option_error_names_equivalent(arguments, equivalent):
    assert f"Use {equivalent}." in get_error_message(*arguments.split(), status=2)


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"train"}))
def test_foreign_option_error_suggests_only_existing_parameters(name):
    message = get_error_message(name, "--dataset", "x", status=2)
    assert "--dataset" in message and "CORPUS" not in message


def test_help_is_not_truncated():
    assert "..." not in run_cli("--help").stdout.partition("Commands:")[2]
    assert "Budget (give one):" in run_cli("train", "--help").stdout


def test_tensorboard_reads_losses_learning_rate_and_samples(book):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    charrnn.train(book, out="run", steps=40, hidden=8, valid_every=20, tensorboard=True)
    charrnn.train(out="run", resume=True, steps=60)
    events = EventAccumulator("run/tensorboard").Reload()
    for tag, key in (("loss/valid", "valid_loss"), ("loss/train", "train_loss"), ("lr", "lr")):
        expected = {line["step"]: line[key] for line in read_metrics("run")}
        assert {event.step: event.value for event in events.Scalars(tag)} == pytest.approx(expected)
    assert [event.step for event in events.Tensors("sample/text_summary")] == [20, 40, 60]
