"""Model and policy files: a zip of JSON and safetensors, with a version and checksums."""

from __future__ import annotations

import hashlib
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np
import safetensors
import safetensors.numpy

import truelift
from truelift.arrays import Array
from truelift.feedback import InputError
from truelift.files import PathLike, replacing
from truelift.storage.schema import FORMAT, RECORDS, TAGS
from truelift.storage.upgrade import Json, from_format_1

T = TypeVar("T")

MAX_BYTES = 2**31
_DAMAGE = (LookupError, TypeError, ValueError, RuntimeError, EOFError, zlib.error, zipfile.BadZipFile)
_MANIFEST, _STATE, _ARRAYS = "manifest.json", "state.json", "arrays.safetensors"


def write(path: PathLike, kind: str, value: object) -> None:
    arrays: dict[str, Array] = {}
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
        with Path(path).expanduser().open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise foreign
            archive = zipfile.ZipFile(file)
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
        state = json.loads(members[_STATE])
        state = from_format_1(state) if manifest["format"] == 1 else state
        if not isinstance(value := _restore(state, safetensors.numpy.load(members[_ARRAYS])), expected):
            raise foreign
        return value
    except InputError:
        raise
    except OSError as error:
        raise refusal(f"cannot be opened: {error.strerror}", "Check the path.") from error
    except (*_DAMAGE, safetensors.SafetensorError) as error:
        raise refusal("is damaged") from error


def _flatten(value: object, arrays: dict[str, Array]) -> Json:
    """A record is `{tag: fields}`, and an array is a reference into `arrays`."""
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
    kind = type(getattr(value, "learner", value))  # A wrapped learner is named as its user knows it.
    if not (tag := TAGS.get(f"{kind.__module__}.{kind.__name__}")):
        raise InputError(
            f"A model file cannot hold a {kind.__name__} without pickle, which runs code when it is opened. "
            "Use the model without saving it, or fit with LightGBM, a linear model or NCF."
        )
    attributes = RECORDS[tag].attributes.items()
    return {tag: {field: _flatten(getattr(value, attribute), arrays) for field, attribute in attributes}}


def _restore(value: Json, arrays: dict[str, Array]) -> object:
    if isinstance(value, list):
        return [_restore(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "array":
        return arrays[content]
    fields = {name: _restore(item, arrays) for name, item in dict(content).items()}
    if tag == "mapping":
        return fields
    attributes = RECORDS[tag].attributes
    return RECORDS[tag].kind(**{attributes[field]: item for field, item in fields.items()})
