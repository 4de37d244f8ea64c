"""Programs written for a release keep working, and what they stored opens with the same values."""

import json
import pickle
import pickletools
from pathlib import Path

import pytest

import release

FOLDER = Path(__file__).parent / "data" / "dde128a"
NAMES, FIELDS, FLAGS, VALUES = (
    json.loads((FOLDER / f"{name}.json").read_text()) for name in ("names", "fields", "flags", "values")
)


def stored(name):
    if name.endswith("Cost"):
        pytest.importorskip("theseus")
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def assert_accepts(name, now, then):
    """Every call that fitted `then` fits `now`, and means the same."""
    ordered = [p for p in then if p[1] != "KEYWORD_ONLY" and p[1] != "VAR_KEYWORD"]
    assert [p[0] for p in now[: len(ordered)]] == [p[0] for p in ordered], name
    current = {p[0]: p for p in now}
    for parameter, kind, default in then:
        assert parameter in current, f"{name} lost {parameter}"
        _, new_kind, new_default = current.pop(parameter)
        assert new_kind == kind and default in (None, new_default), f"{name} changed {parameter}"
    assert all(default is not None for *_, default in current.values()), f"{name} has a new required argument"


def assert_values(got, expected):
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        got, expected = list(got.values()), list(expected.values())
    if isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            assert_values(*pair)
    else:  # Queries are computed again, perhaps by another processor.
        assert got == (pytest.approx(expected, abs=1e-6) if isinstance(expected, float) else expected)


@pytest.mark.parametrize("module", NAMES)
def test_names_parameters_and_defaults(module):
    if module.endswith("theseus"):
        pytest.importorskip("theseus")
    now = release.surface(module)
    assert not NAMES[module].keys() - now.keys()
    for name, then in NAMES[module].items():
        if then is not None:
            assert_accepts(name, now[name], then)


@pytest.mark.parametrize(
    "changed",
    [lambda b, a=1, *, c=2: 0, lambda a, b=0, *, c=2: 0, lambda a, b=1: 0, lambda a, b=1, *, c=2, d: 0],
)
def test_a_changed_signature_is_noticed(changed):
    with pytest.raises(AssertionError):
        assert_accepts("f", release.parameters(changed), release.parameters(lambda a, b=1, *, c=2: 0))


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    now = release.flags()[command]
    for flag, then in FLAGS[command].items():
        rule = now.pop(flag)
        assert {**rule, "choices": then["choices"]} == then, flag
        assert not rule["choices"] or (then["choices"] and {*then["choices"]} <= {*rule["choices"]}), flag
    assert not any(rule["required"] for rule in now.values())


@pytest.mark.parametrize("name", VALUES)
def test_a_released_pickle_opens_whole(name):
    thing = stored(name)
    assert type(thing).__name__ == name
    assert list(getattr(thing, "_fields", ())) == FIELDS.get(name, [])
    assert_values(release.values(thing), VALUES[name])
    assert_values(release.values(pickle.loads(pickle.dumps(thing))), VALUES[name])


@pytest.mark.parametrize("name", VALUES)
def test_a_new_pickle_names_public_modules_alone(name):
    strings = [
        text for code, text, _ in pickletools.genops(pickle.dumps(stored(name), 2)) if code.name == "GLOBAL"
    ]
    ours = {text.split()[0] for text in strings if text.startswith("geomtaichi")}
    assert ours and ours <= set(release.MODULES)
