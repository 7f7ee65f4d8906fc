"""Trials as a safetensors file, which holds only numbers and text. See docs/authoring.md."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from flag_gems.backends import ConfigError
from flag_gems.backends.files import MOST_UNPACKED_BYTES, Section, check_format, parse_json, write_whole
from flag_gems.install.environment import InstallError
from flag_gems.runtime.registry import Case
from flag_gems.runtime.shapes_file import decode_arguments, encode_arguments
from flag_gems.toolkit.verify.trials import Expected, Trial, Variation

FORMAT = 1
_KIND = "flag_gems golden"
_PARTS = ("exact", "native", "allowed")


def write_golden(path: Path, trials: Mapping[str, Sequence[Trial]]) -> None:
    """`trials` are by op. Readers see the old file or the new one, never a part."""
    tensors: dict[str, Tensor] = {}

    def stored(x: Tensor) -> str:
        tensors[key := str(len(tensors))] = x.clone(memory_format=torch.contiguous_format)
        return key

    def entry(trial: Trial) -> dict[str, Any]:
        variation = trial.variation
        return {
            "dtype": trial.dtype,
            "layout": variation.layout,
            "values": variation.values,
            **encode_arguments(variation.case.args, variation.case.kwargs),
            "memory": list(map(stored, trial.memory)),
            "expected": [
                x and {"strides": x.native.stride(), **{part: stored(getattr(x, part)) for part in _PARTS}}
                for x in trial.expected
            ],
        }

    ops = json.dumps({op: list(map(entry, own)) for op, own in trials.items()}, separators=(",", ":"))
    metadata = {"kind": _KIND, "format": str(FORMAT), "torch": str(torch.__version__), "ops": ops}
    try:
        write_whole(path, safetensors.torch.save(tensors, metadata))
    except OSError as error:
        raise InstallError(f"{path}: cannot be written: {error.strerror}") from None


def read_golden(path: Path) -> dict[str, list[Trial]]:
    """Raises ConfigError."""
    try:
        if path.stat().st_size > MOST_UNPACKED_BYTES:
            raise ConfigError(f"{path}: it is larger than the limit of {MOST_UNPACKED_BYTES // 2**30} GiB")
        with safetensors.safe_open(path, "pt") as file:
            metadata, keys = file.metadata() or {}, file.keys()
            tensors = {key: file.get_tensor(key) for key in keys}
    except (OSError, safetensors.SafetensorError) as error:
        raise ConfigError(f"{path}: cannot be read as a safetensors file: {error}") from None
    if metadata.get("kind") != _KIND:
        raise ConfigError(f"{path}: it was not written by `flaggems verify --save-golden`")
    check_format(Section(metadata, str(path)), FORMAT)
    try:
        return {op: [_trial(x, tensors) for x in own] for op, own in parse_json(metadata["ops"]).items()}
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise ConfigError(f"{path}: it is damaged ({type(error).__name__}: {error})") from None


def _trial(entry: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Trial:
    def expected(keys: Mapping[str, Any]) -> Expected:
        exact, native, allowed = (tensors[keys[part]] for part in _PARTS)
        if not exact.shape == native.shape == allowed.shape:
            raise ValueError("a result's parts differ in shape")
        if 0 not in keys["strides"]:
            native = torch.empty_strided(native.shape, keys["strides"], dtype=native.dtype).copy_(native)
        return Expected(exact, native, allowed)

    variation = Variation(Case("", *decode_arguments(entry)), entry["layout"], entry["values"])
    memory = [tensors[key] for key in entry["memory"]]
    if [(x.shape, x.dtype) for x in memory] != [((x.span,), x.dtype) for x in variation.tensors]:
        raise ValueError("a call's data does not fit its tensors")
    return Trial(entry["dtype"], variation, memory, [keys and expected(keys) for keys in entry["expected"]])
