"""Model and policy files: a zip of JSON and safetensors, with a version and checksums."""

from __future__ import annotations

import hashlib
import importlib
import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors
import safetensors.numpy

import truelift
from truelift.feedback import InputError
from truelift.files import PathLike, replacing
from truelift.storage.upgrade import upgraded

T = TypeVar("T")

FORMAT = 2
MAX_BYTES = 2**31
_MANIFEST, _STATE, _ARRAYS = "manifest.json", "state.json", "arrays.safetensors"

# The only types that a file can name. Their names and fields are the format: see `upgrade`.
_TYPES = {
    "encoding.features": "Column Encoder",
    "campaigns.roles": "Arms Roles",
    "encoding.layout": "Layout",
    "economics": "Cash Coupon",
    "models.engine.factors": "Factors",
    "models.engine.forest": "Forest",
    "models.engine.terms": "Regression",
    "models.engine.stack": "Scale Stack",
    "models.dense": "Dense",
    "models.estimators": "ByArm FromScores",
    "models.learners": "BoosterText EachTarget IdMeans LearnerFit Linear NetworkFit TreeFit",
    "models.neural.methods": "ArmNetworks StrataNetwork",
    "models.neural.network": "Architecture Network",
    "models.neural.settings": "Encoded",
    "models.model": "Fold Model",
    "models.orders": "OrderValues",
    "models.payouts": "PayoutTable Payouts",
    "models.watermark": "Watermark",
    "models.response": "Response",
    "policy.allocation": "Cutoff",
    "policy.experiment": "Experiment",
    "policy.rule": "Rule",
    "policy.budget": "Budget",
    "policy.live": "Policy",
    "policy.valuation": "Valuation",
}
_MODULES = {name: f"truelift.{module}" for module, names in _TYPES.items() for name in names.split()}


def write(path: PathLike, kind: str, value: object) -> None:
    arrays: dict[str, Any] = {}
    state = json.dumps(_flatten(value, arrays)).encode()
    members = {_STATE: state, _ARRAYS: safetensors.numpy.save(arrays)}
    if sum(map(len, members.values())) > MAX_BYTES:
        raise InputError(f"This {kind} is over the limit of 2 GiB. Fit it with fewer distinct ids.")
    manifest = {"truelift": truelift.__version__, "format": FORMAT, "kind": kind}
    manifest["sha256"] = {name: hashlib.sha256(data).hexdigest() for name, data in members.items()}
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in {_MANIFEST: json.dumps(manifest, indent=1).encode(), **members}.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, 1)


def read(path: PathLike, kind: str, expected: type[T]) -> T:
    def refusal(reason: str, fix: str = "Copy it again, or make a new one.") -> InputError:
        return InputError(f"{path} {reason}. {fix}")

    foreign = refusal(f"is not a truelift {kind} file, or was cut short", "Check the path, or copy it again.")
    try:
        with zipfile.ZipFile(Path(path).expanduser()) as archive:
            if _MANIFEST not in archive.namelist():
                raise foreign
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES + 2**20:
                raise refusal("unpacks to over the limit of 2 GiB")
            manifest = json.loads(archive.read(_MANIFEST))
            if not isinstance(manifest, dict) or "truelift" not in manifest:
                raise foreign
            if manifest["format"] > FORMAT:
                raise refusal(f"is from a newer truelift ({manifest['truelift']!r})", "Upgrade to open it.")
            if manifest["kind"] != kind:
                raise refusal(f"is a {manifest['kind']!r} file", f"Give a {kind} file here.")
            members = {name: archive.read(name) for name in (_STATE, _ARRAYS)}
        if any(hashlib.sha256(data).hexdigest() != manifest["sha256"][n] for n, data in members.items()):
            raise refusal("was altered after it was saved")
        value = _restore(
            upgraded(json.loads(members[_STATE]), manifest["format"]),
            safetensors.numpy.load(members[_ARRAYS]),
        )
        if not isinstance(value, expected):
            raise foreign
        return value
    except InputError:
        raise
    except zipfile.BadZipFile as error:
        raise (refusal("is damaged") if "CRC" in str(error) else foreign) from error
    except OSError as error:
        raise refusal(f"cannot be opened: {error.strerror}", "Check the path.") from error
    except (
        LookupError,
        TypeError,
        ValueError,
        RuntimeError,
        EOFError,
        zlib.error,
        safetensors.SafetensorError,
    ) as error:
        raise refusal("is damaged") from error


def _flatten(value: Any, arrays: dict[str, Any]) -> Any:
    """As JSON. An object is `{type's name: fields}`, and an array is a reference into `arrays`."""
    if isinstance(value, np.ndarray):
        arrays[str(len(arrays))] = np.ascontiguousarray(value)
        return {"array": str(len(arrays) - 1)}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_flatten(item, arrays) for item in value]
    if isinstance(value, Mapping):
        return {"mapping": {str(key): _flatten(item, arrays) for key, item in value.items()}}
    name = type(value).__name__
    if not is_dataclass(value) or _MODULES.get(name) != type(value).__module__:
        raise InputError(
            f"A model file cannot hold a {name} without pickle, which runs code when it is opened. "
            "Use the model without saving it, or fit with LightGBM, a linear model or NCF."
        )
    return {name: {field.name: _flatten(getattr(value, field.name), arrays) for field in fields(value)}}


def _restore(value: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(value, list):
        return [_restore(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    ((name, content),) = value.items()
    if name == "array":
        return arrays[content]
    parts = {key: _restore(item, arrays) for key, item in dict(content).items()}
    return parts if name == "mapping" else getattr(importlib.import_module(_MODULES[name]), name)(**parts)
