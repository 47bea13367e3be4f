"""Training settings and presets, and the validation of every option against its annotation."""

import os
import re
import types
import typing
from collections.abc import Callable, Mapping
from functools import cache, partial
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from charrnn.errors import SettingError, format_option_name

Cell = Literal["lstm", "gru", "rnn", "rnn-relu"]
State = Literal["carry", "reset"]
Optimizer = Literal["muon", "adamw", "sgd"]
Precision = Literal["auto", "float32", "bfloat16", "float16"]
InferencePrecision = Literal["auto", "float32", "int8"]
Format = Literal["text", "csv", "json", "parquet", "lexicon"]
Dialect = Literal["comma", "semicolon", "tab", "unquoted-tab"]
LabelBy = Literal["file", "folder"]
Name = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(ge=1, le=10**15)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
NonNegative = Annotated[float, Meta(ge=0, le=1e9)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Width = Annotated[int, Meta(ge=1, le=16_384)]
Widths = Annotated[tuple[Width, ...], Meta(min_length=1, max_length=32)]
Depth = Annotated[int, Meta(ge=1, le=32)]
Orders = Annotated[tuple[Annotated[int, Meta(ge=1, le=10)], ...], Meta(max_length=10)]
Window = Annotated[int, Meta(ge=1, le=4096)]
Context = Annotated[int, Meta(ge=0, le=1 << 20)]
BatchSize = Annotated[int, Meta(ge=1, le=1 << 20)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Seed = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Settings = dict[str, Any]

# Settings that are typed as text and converted here, such as `hidden = "120,70"`
SHORT_FORMS = ("hidden", "time", "ngrams", "max_size")
BUDGETS = ("epochs", "steps", "time")
ITEM_RULES = ("lines", "column", "separator", "files", "source_column")
MIN_LONG_ITEM_CHARACTERS = 30  # a shorter item is a name or a title rather than a sentence
_VALIDATION_KEYS = ("valid", "valid_fraction")
# Settings that must keep their default values
_UNSUPPORTED_FOR_PAIRS = (
    *("words", "bidirectional", "state", "last_only", "mask", "context", "plain_share"),
    *("lines", "column", "separator", "files", "label_by", "ngrams", "table_lr", "valid_mid_pass"),
)
_UNSUPPORTED_FOR_BIDIRECTIONAL = ("words", "last_only", "lines", "column", "label_by")
_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_DURATION = r"(\d*\.?\d+) ?(|s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?)"
_PACKAGE = Path(__file__).parent
# A wheel has the presets inside the package, a checkout beside it.
_PRESET_DIRECTORY = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"


class Option(NamedTuple):
    """Marks a field as an option of the command line too. Its type and default are the field's."""

    help: str
    metavar: str | None = None
    group: str = "Options"
    short: str | None = None
    once: bool = False  # whether repeating it is an error; by default the last value is used


_budget, _data = partial(Option, group="Budget (give one)"), partial(Option, group="Data")
_records = partial(Option, group="Items")
_column = partial(_records, metavar="NAME", once=True)
_model, _training = partial(Option, group="Model"), partial(Option, group="Training")


class RecordOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How files are read as items and labels."""

    lines: Annotated[bool, _records("Each line is one item.")] = False
    column: Annotated[Name | None, _column("This column or field is the item.")] = None
    format: Annotated[Format | None, _records("Default: by the file's suffix.")] = None
    dialect: Annotated[
        Dialect | None, _records("How a CSV or TSV file is split. Default: detected.")
    ] = None
    separator: Annotated[Name | None, _records("This text separates the items.", "TEXT")] = None
    files: Annotated[bool, _records("Each file is one item.")] = False
    label_column: Annotated[Name | None, _column("This column is the label.")] = None
    label_by: Annotated[LabelBy | None, _records("The label is the file or directory name.")] = None
    source_column: Annotated[
        Name | tuple[Name, ...] | None,
        _records("This column is the source of a pair. Repeatable.", "NAME"),
    ] = None
    target_column: Annotated[Name | None, _column("This column is its target.")] = None

    def __post_init__(self) -> None:
        if self.target_column in self.source_columns:
            raise SettingError("the source and the target must be different columns")
        if self.source_column and self.has_labels:
            raise SettingError("pairs have no labels, so omit the label option")
        require_exclusive(**{key: getattr(self, key) or None for key in ITEM_RULES})
        require_exclusive(label_column=self.label_column, label_by=self.label_by)
        if self.label_column and not self.column:
            raise build_requirement_error("label_column", "column")
        if self.dialect and not self.columns:
            raise build_requirement_error("dialect", "column")
        if self.dialect and self.format not in (None, "csv"):
            raise SettingError(f"{format_option_name('dialect')} is for CSV, not {self.format}")
        if self.columns and self.format == "text":
            raise SettingError(f"{format_option_name('format')} text has no columns to select")

    @property
    def source_columns(self) -> tuple[str, ...]:
        names = self.source_column or ()
        return (names,) if isinstance(names, str) else names

    @property
    def columns(self) -> list[str]:
        """The names that are set: the text and its label, or the sources and the target."""
        names = (self.column, self.label_column, *self.source_columns, self.target_column)
        return [name for name in names if name]

    @property
    def makes_items(self) -> bool:
        return any(getattr(self, key) for key in ITEM_RULES) or self.format not in (None, "text")

    @property
    def has_labels(self) -> bool:
        return bool(self.label_column or self.label_by)


class Config(RecordOptions, frozen=True, kw_only=True):
    """Every setting of a run. `training.hyperparameters` derives the unset ones."""

    corpus: tuple[str, ...] = ()
    has_pairs: bool = False  # set by the two columns, by `pairs`, or by the pretrained model
    time: Annotated[Positive | None, _budget("Train for this long.", "90s|10m|2h")] = None
    steps: Annotated[Count | None, _budget("Train for this many steps.", "N")] = None
    epochs: Annotated[Positive | None, _budget("Read the text this many times.", "N")] = None

    words: Annotated[bool, _data("The symbols are words and punctuation marks.")] = False
    mask: Annotated[
        tuple[Name, ...], _data("Read what matches as one placeholder. Repeatable.", "REGEX")
    ] = ()
    valid: Annotated[str | None, _data("Hold out this text.", "FILE")] = None
    valid_fraction: Annotated[Fraction, _data("Hold out this fraction of the corpus.", "F")] = 0.1
    keep_repeats: Annotated[bool, _data("Learn every copy of a passage or an item.")] = False
    learn_random_strings: bool = False
    min_count: Annotated[Count, _data("Rarer symbols become unknown.", "N")] = 1

    init_from: Annotated[
        Name,
        _model("Fine-tune this model. Default: a packaged one where it helps.", "auto|none|MODEL"),
    ] = "auto"
    cell: Annotated[Cell, _model("The kind of layer. Default: lstm.")] = "lstm"
    hidden: Annotated[Widths, _model("The width of each layer.", "N,N,...")] = (192, 192)
    layers: Annotated[Depth | None, _model("That many layers of one width.", "N")] = None
    bidirectional: Annotated[bool, _model("Train a model for `fill`.")] = False
    window: Annotated[
        Window, _model("Symbols in a window. Default: 10, or more for long items.", "N")
    ] = 10
    state: Annotated[State, _model("Whether a window starts from the last one's state.")] = "carry"
    ngrams: Annotated[
        Orders, _model("The lengths of the n-grams in the n-gram table.", "N,N,...|none")
    ] = ()
    context: Annotated[Context, _model("How far back the copy head looks; 0 for none.", "N")] = 0
    max_size: Annotated[Count | None, _model("The maximum size of the model file.", "5MB")] = None
    forget_bias: Annotated[Bias, _model("The forget gate's initial bias.", "B")] = 0.0

    batch_size: Annotated[BatchSize, _training("Windows in a step.", "N")] = 128
    stride: Annotated[Count, _training("Characters between reset windows.", "N")] = 1
    last_only: bool = False
    dropout: Annotated[Fraction, _training("The fraction of outputs dropped.", "P")] = 0.0
    weight_dropout: Fraction = 0.0
    optimizer: Annotated[Optimizer, _training("Default: muon.")] = "muon"
    lr: Annotated[Positive, _training("The peak learning rate.", "RATE")] = 0.03
    schedule: Literal["linear", "constant"] = "linear"
    clip: Annotated[NonNegative, _training("The maximum gradient norm; 0 for none.", "NORM")] = 1.0
    weight_decay: NonNegative = 0.0
    embedding_decay: NonNegative = 0.0
    label_smoothing: Fraction = 0.0
    table_lr: NonNegative = 0.25  # Adagrad's learning rate for the n-gram embedding
    plain_share: Fraction = 0.3  # the weight of the loss without the copy head
    useful_steps: Annotated[int, Meta(ge=0, le=10**15)] | None = None  # the first lr cycle
    average: Fraction = 0.0  # the EMA decay of the weights; 0 for no EMA
    precision: Annotated[Precision, _training("The dtype of matrix multiplications.")] = "auto"
    valid_every: Annotated[
        Count | Literal["epoch"] | None, _training("Steps between validations.", "N")
    ] = None
    valid_mid_pass: bool = True
    valid_size: Count = 500_000
    tensorboard: Annotated[bool, _training("Also write TensorBoard event files.")] = False
    rng_seed: Annotated[Seed, _training("The random number seed. Default: 0.", "N")] = 0

    def __post_init__(self) -> None:
        if bool(self.source_column) != bool(self.target_column):
            options = " and ".join(map(format_option_name, ["source_column", "target_column"]))
            raise SettingError(f"{options} go together")
        super().__post_init__()
        require_exclusive(**{key: getattr(self, key) for key in BUDGETS})

    @classmethod
    def from_stored(cls, settings: Mapping[str, Any]) -> "Config":
        return msgspec.convert(settings, cls)

    @property
    def windowed(self) -> bool:
        """Whether each prediction depends on exactly the last `window` characters."""
        return self.state == "reset" and not self.bidirectional


def list_presets() -> list[str]:
    return sorted(path.stem for path in _PRESET_DIRECTORY.glob("*.toml"))


def gather_settings(preset: str | Path | None, options: Mapping[str, Any]) -> Settings:
    """Returns the user's validated settings. `options` override those of the preset."""
    user_settings = validate_options(Config, options)
    inherited = _read_preset(preset) if preset else {}
    for exclusive in (BUDGETS, _VALIDATION_KEYS, (*ITEM_RULES, "target_column")):
        if user_settings.keys() & set(exclusive):
            inherited = {key: value for key, value in inherited.items() if key not in exclusive}
    settings = inherited | user_settings
    require_exclusive(**{key: settings.get(key) for key in _VALIDATION_KEYS})
    Config(**settings)  # checks the combination
    return settings


def build_config(user_settings: Settings) -> Config:
    """Returns the settings that are known before the corpus is read. Raises if they conflict."""

    def require_defaults(reason: str, *keys: str) -> None:
        require_settings(user_settings, {key: getattr(Config(), key) for key in keys}, reason)

    config = Config(**user_settings)
    if config.has_pairs:
        require_defaults("a model of pairs requires", *_UNSUPPORTED_FOR_PAIRS)
    if config.bidirectional:
        require_defaults("a bidirectional model requires", *_UNSUPPORTED_FOR_BIDIRECTIONAL)
        require_settings(user_settings, {"state": "reset"}, "a bidirectional model requires")
        config = replace(config, state="reset", window=user_settings.get("window", 32))
    reset = f"{format_option_name('state')} reset"
    if not config.windowed:
        require_defaults(f"all but a unidirectional model with {reset} require", "stride")
    if config.state == "reset":
        reason = f"a model with {reset} has no n-gram table and no copy head, so it requires"
        require_defaults(reason, "ngrams", "context")
    if config.layers and "hidden" in user_settings and len(config.hidden) != config.layers:
        if len(config.hidden) > 1:
            hidden, layers = map(format_option_name, ("hidden", "layers"))
            width_count = len(config.hidden)
            raise SettingError(f"{hidden} has {width_count} widths; {layers} is {config.layers}")
        config = replace(config, hidden=config.hidden * config.layers)
    return config


def require_settings(user_settings: Settings, expected: Settings, reason: str) -> None:
    if mismatches := find_mismatches(user_settings, expected):
        raise SettingError(f"{reason} {mismatches[0]}. Leave the setting out.")


def find_mismatches(user_settings: Settings, expected: Settings) -> list[str]:
    """Describes each of `user_settings` that differs from its `expected` value."""
    actual = dict(user_settings)
    if len(actual.get("hidden", ())) == 1:
        actual["hidden"] *= actual.get("layers", 1)
    return [
        f"{format_option_name(key)} {format_value(value)}, not {format_value(actual[key])}"
        for key, value in expected.items()
        if actual.get(key, value) != value
    ]


def format_value(value: object) -> str:
    """Formats a tuple as it is typed on the command line."""
    return (",".join(map(str, value)) or "none") if isinstance(value, tuple) else str(value)


def parse[S: msgspec.Struct](struct: type[S], options: Mapping[str, Any]) -> S:
    """Builds a struct from validated keyword arguments. None selects the default."""
    return struct(**validate_options(struct, options))


def convert(name: str, value: Any, hint: Any) -> Any:
    """Converts `value` to the type `hint`, or raises an error that names the parameter `name`."""
    if getattr(value, "shape", None) == ():  # a NumPy scalar
        value = value.item()
    literals = [type_ for type_ in get_union_members(hint) if typing.get_origin(type_) is Literal]
    choices = [choice for literal in literals for choice in typing.get_args(literal)]
    if choices and isinstance(value, str):
        if value.lower() not in choices:
            raise SettingError(f"bad {name}: expected {' or '.join(choices)}, got {value!r}")
        return value.lower()
    try:
        return msgspec.convert(os.fspath(value) if isinstance(value, os.PathLike) else value, hint)
    except msgspec.ValidationError as error:
        problem = str(error).partition(" - at ")[0].replace("`", "").replace("null", "None")
        if isinstance(value, int | float | str):
            problem += f" {value!r:.40}" if ", got" in problem else f", got {value!r:.40}"
        raise SettingError(f"bad {name}: {problem[0].lower()}{problem[1:]}") from None


def build_requirement_error(key: str, *required_keys: str) -> SettingError:
    alternatives = " or ".join(map(format_option_name, required_keys))
    return SettingError(f"{format_option_name(key)} requires {alternatives}")


def require_exclusive(**values: Any) -> None:
    """A value that is None or False counts as unset."""
    keys = [key for key, value in values.items() if value is not None and value is not False]
    if len(keys) > 1:
        *others, last = map(format_option_name, keys)
        raise SettingError(f"give only one of {', '.join(others)} and {last}")


@cache
def get_field_types(struct: type[msgspec.Struct]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(struct)}


def get_union_members(hint: Any) -> list[Any]:
    """Returns the members of a union, without their `Annotated` metadata."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return get_union_members(parts[0])
    if origin in (typing.Union, types.UnionType):
        return [member for part in parts for member in get_union_members(part)]
    return [hint]


def _read_preset(preset: str | Path) -> Settings:
    path = _PRESET_DIRECTORY / f"{preset}.toml" if preset in list_presets() else Path(preset)
    if not path.exists():
        raise SettingError(f"no config file {preset}. The presets are {', '.join(list_presets())}.")
    try:
        return validate_options(Config, msgspec.toml.decode(path.read_text("utf-8-sig")), str)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SettingError(f"{path} is not valid TOML in UTF-8: {error}") from error
    except SettingError as error:
        raise SettingError(f"{path}: {error}") from None


def validate_options(
    struct: type[msgspec.Struct],
    options: Mapping[str, Any],
    format_name: Callable[[str], str] = format_option_name,
) -> Settings:
    """Returns the options that are not None, each converted to the type of its field."""
    hints = get_field_types(struct)
    for key in options.keys() - hints.keys():
        from difflib import get_close_matches

        matches = get_close_matches(key, hints, n=1, cutoff=0.3)
        hint = f" Did you mean {matches[0]!r}?" if matches else ""
        raise SettingError(f"unknown option {key!r}.{hint}")
    return {
        key: convert(format_name(key), _expand_short_form(format_name(key), key, value), hints[key])
        for key, value in options.items()
        if value is not None and not (key == "source_column" and value in ((), []))
    }


def _expand_short_form(name: str, key: str, value: Any) -> Any:
    """Expands the short forms `hidden = "120,70"`, `time = "10m"` and `corpus = "book.txt"`."""
    match key, value:
        case "hidden", Integral() | str():
            if not re.fullmatch(r"\d+( *, *\d+)*", str(value)):
                raise SettingError(f"bad {name}: expected widths such as 120,70,50, got {value!r}")
            return [int(width) for width in str(value).split(",")]
        case "time", str():
            if not (match := re.fullmatch(_DURATION, value.lower())):
                raise SettingError(f"bad {name}: expected a time such as 90s or 2h, got {value!r}")
            return float(match[1]) * _SECONDS_PER_UNIT[match[2][:1]]
        case "ngrams", Integral() | str():
            if not re.fullmatch(r"none|\d+( *, *\d+)*", text := str(value).lower()):
                raise SettingError(f"bad {name}: expected none or a list like 2,3,4, got {value!r}")
            return sorted(set(map(int, re.findall(r"\d+", text))))
        case "max_size", str():
            if not (match := re.fullmatch(r"(\d*\.?\d+) ?([kmg]?)(i?)b?", value.lower())):
                raise SettingError(f"bad {name}: expected a size such as 5MB, got {value!r}")
            return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmg".find(match[2]))
        case "column" | "label_column" | "source_column" | "target_column", Integral():
            return str(value)
        case "source_column", list() | tuple():
            names = [_expand_short_form(name, "column", column) for column in value]
            return names[0] if len(names) == 1 else names
        case "corpus" | "mask", str() | Path():
            return [str(value)]
        case "corpus", list() | tuple():
            return [str(source) for source in value]
    return value
