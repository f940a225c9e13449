import dataclasses
import hashlib
import json
import pickle
import zipfile

import polars as pl
import pytest
from conftest import SHOP

import truelift as tl
from truelift.storage import archive, schema


def members(path):
    with zipfile.ZipFile(path) as file:
        return {name: file.read(name) for name in file.namelist()}


def rewritten(source, target, state=None, sign=False, **manifest):
    parts = members(source)
    parts["state.json"] = state or parts["state.json"]
    manifest = json.loads(parts["manifest.json"]) | manifest
    if sign:
        manifest["sha256"]["state.json"] = hashlib.sha256(parts["state.json"]).hexdigest()
    with zipfile.ZipFile(target, "w") as file:
        for name, data in (parts | {"manifest.json": json.dumps(manifest)}).items():
            file.writestr(name, data)
    return target


def test_the_file_holds_no_ids_and_no_rare_text(shop, tmp_path):
    log = shop.log[:3000].with_columns(email=pl.col("customer") + "@example.com")
    tl.fit(tl.Campaign(log, **SHOP)).save(tmp_path / "m")
    content = b"".join(members(tmp_path / "m").values()).lower()
    assert b"example.com" not in content
    assert log["customer"][0].lower().encode() not in content


def test_a_bad_file_is_refused_by_name(saved, tmp_path):
    good, bad = saved / "model.truelift", tmp_path / "bad.truelift"
    state = members(good)["state.json"]
    faults = {
        "cut short": lambda: bad.write_bytes(good.read_bytes()[:-200]),
        "not a truelift model": lambda: bad.write_bytes(pickle.dumps({})),
        "altered": lambda: rewritten(good, bad, state.replace(b"coupon", b"kupons")),
        "newer truelift": lambda: rewritten(good, bad, format=archive.FORMAT + 1),
        "'policy' file": lambda: rewritten(good, bad, kind="policy"),
        "damaged": lambda: rewritten(good, bad, b'{"Popen": {"args": "true"}}', sign=True),
        "cannot be opened": bad.unlink,
    }
    for message, spoil in faults.items():
        spoil()
        with pytest.raises(tl.InputError, match=rf"bad\.truelift.*{message}"):
            tl.load(bad)


def test_a_flipped_byte_never_gives_another_model(saved, model, shop, tmp_path):
    content, expected = (saved / "model.truelift").read_bytes(), tl.score(model, shop.audience[:20])
    for place in range(0, len(content), len(content) // 60):
        (tmp_path / "m").write_bytes(content[:place] + bytes([content[place] ^ 4]) + content[place + 1 :])
        try:
            opened = tl.load(tmp_path / "m")
        except tl.InputError:
            continue
        assert tl.score(opened, shop.audience[:20]).equals(expected)


def test_a_file_that_unpacks_past_the_limit_is_refused(saved, monkeypatch):
    monkeypatch.setattr(archive, "MAX_BYTES", -(2**20))
    with pytest.raises(tl.InputError, match="over the limit"):
        tl.load(saved / "model.truelift")


@pytest.mark.parametrize("tag", schema.RECORDS)
def test_the_schema_covers_every_attribute_of_its_class(tag):
    record = schema.RECORDS[tag]
    assert set(record.attributes.values()) == {field.name for field in dataclasses.fields(record.kind)}
