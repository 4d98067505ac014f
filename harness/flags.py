"""The fields of `train.Settings` as text: their flags, and the names of runs."""

import os
import re
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import asdict, field, fields, replace
from pathlib import Path
from typing import Any, get_args

from dropout import ARMS, GRANULARITIES, LOCATIONS, Scheme
from schedules import SCHEDULES

Settings = Any  # `train.Settings`. It is not imported, since users have a train.py of their own.
LARGEST = 1e38  # about the largest fp32 number


def setting(default: object, help_text: str) -> Any:
    return field(default=default, metadata={"help": help_text})


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def path(text: str) -> Path:
    return Path(text).expanduser()


def check_positive(settings: Settings, *keys: str, or_zero: bool = False) -> None:
    for key in keys:
        value = getattr(settings, key)
        if value is None or (or_zero and value == 0):
            continue
        if not 0 < value < LARGEST:
            wanted = "0 or more" if or_zero else "positive"
            raise ValueError(f"{flag(key)} must be {wanted} and below {LARGEST}, not {value}")


def add(parser: ArgumentParser, settings_class: type) -> None:
    """A setting's flag is None unless it is given, so that it can alter any run."""
    add = parser.add_argument
    for entry in fields(settings_class):
        kind: Any = get_args(entry.type)[0] if get_args(entry.type) else entry.type  # or None
        text = f"{entry.metadata.get('help', '')} (default: {entry.default})".replace("%", "%%")
        if kind is Scheme:
            add("--dropout", choices=ARMS, help="default: specialized; the next four alter it")
            add("--location", choices=LOCATIONS)
            add("--granularity", choices=GRANULARITIES)
            add("--schedule", choices=SCHEDULES)
            add("--min-survival", type=float, help="the lowest chance to keep (default: 0.5)")
        elif kind is bool:
            action: Any = BooleanOptionalAction if entry.default else "store_true"
            add(flag(entry.name), action=action, default=None, help=text)
        elif entry.type in (kind, kind | None) and kind in (int, float, str):
            add(flag(entry.name), type=os.path.expanduser if kind is str else kind, help=text)
        else:
            raise TypeError(f"the setting {entry.name} must be a bool, int, float or str")
    add("--data-dir", type=path, default="data", help="where CIFAR is or goes (default: data)")
    add("--device", help="cpu, cuda, cuda:N or mps (default: the best at hand)")
    add("--plain", action="store_true", help="run the model as written: eager, fp32")


def given(args: Namespace, kind: type) -> dict:
    """The flags that were given, of those that set the fields of a dataclass."""
    values = {entry.name: getattr(args, entry.name) for entry in fields(kind)}
    return {key: value for key, value in values.items() if value is not None}


def apply(args: Namespace, settings: Settings) -> Settings:
    values = given(args, type(settings))
    choices = given(args, Scheme)
    if args.dropout == "none" and choices:
        raise ValueError(f"{', '.join(map(flag, choices))} has no meaning with --dropout none")
    scheme = ARMS[args.dropout] if args.dropout else settings.dropout
    values["dropout"] = replace(scheme, **choices) if scheme else None
    return replace(settings, **values)


def spell(settings: Settings) -> list[str]:
    """The arguments of train.py that give these settings."""
    values = {"dataset": settings.dataset, "model": settings.model}
    if arm_name(settings.dropout) in ARMS:
        values["dropout"] = arm_name(settings.dropout)
    else:
        values |= asdict(settings.dropout)
    words = []
    for key, value in (values | changes(settings) | {"seed": settings.seed}).items():
        if isinstance(value, bool):
            words.append(flag(key if value else f"no_{key}"))
        else:
            words.append(f"{flag(key)}={value}")
    return words


def arm_name(scheme: Scheme | None) -> str:
    """Such as "none", "standard", "specialized-0.8" or "pre-layer-uniform"."""
    if scheme is None:
        return "none"
    name = f"{scheme.location}-{scheme.granularity}-{scheme.schedule}"
    for arm, known in ARMS.items():
        if known == replace(scheme, min_survival=Scheme.min_survival):
            name = arm
    if scheme.min_survival != Scheme.min_survival:
        name += f"-{scheme.min_survival}"
    return name


def changes(settings: Settings) -> dict[str, Any]:
    """What differs from the defaults, apart from the four settings that every name has."""
    changed = {}
    for entry in fields(settings):
        value = getattr(settings, entry.name)
        if value != entry.default and entry.name not in ("dataset", "model", "dropout", "seed"):
            changed[entry.name] = value
    return changed


def short_name(path: str) -> str:
    """A data set's path, as a part of a file name."""
    return re.sub(r"\W+", "_", Path(path).absolute().stem)


def run_name(settings: Settings, plain: bool = False) -> str:
    """The run's folder, unless --out names another."""
    parts = [short_name(settings.dataset), settings.model, arm_name(settings.dropout)]
    for key, value in changes(settings).items():
        if key == "validate":
            parts.append("validation")
        elif isinstance(value, str):
            parts.append(f"{key}_{short_name(value)}")
        else:
            parts.append(key if value is True else f"{key}{value}")
    parts.append(f"seed{settings.seed}")
    if plain:
        parts.append("plain")
    return "-".join(parts)
