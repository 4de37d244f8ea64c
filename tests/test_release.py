"""Programs written for a release keep working, and what they stored opens with the same values."""

import json
import pickle
import pickletools
from pathlib import Path

import pytest
import release

DATA = Path(__file__).parent / "data"
RELEASES = "dde128a", "ec9d794"


def recorded(kind):
    return {
        (commit, name): facts
        for commit in RELEASES
        for name, facts in json.loads((DATA / commit / f"{kind}.json").read_text()).items()
    }


def each(facts):
    return pytest.mark.parametrize(("commit", "name"), facts)


NAMES, FIELDS, FLAGS, VALUES = map(recorded, ("names", "fields", "flags", "values"))


def stored(commit, name):
    if "Cost" in name:
        pytest.importorskip("theseus")
    return pickle.loads((DATA / commit / f"{name}.pickle").read_bytes())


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


@each(NAMES)
def test_names_parameters_and_defaults(commit, name):
    if name.endswith("theseus"):
        pytest.importorskip("theseus")
    now = release.surface(name)
    assert not NAMES[commit, name].keys() - now.keys()
    for member, then in NAMES[commit, name].items():
        if then is not None:
            assert_accepts(member, now[member], then)


@pytest.mark.parametrize(
    "changed",
    [lambda b, a=1, *, c=2: 0, lambda a, b=0, *, c=2: 0, lambda a, b=1: 0, lambda a, b=1, *, c=2, d: 0],
)
def test_a_changed_signature_is_noticed(changed):
    with pytest.raises(AssertionError):
        assert_accepts("f", release.parameters(changed), release.parameters(lambda a, b=1, *, c=2: 0))


@each(FLAGS)
def test_flags(commit, name):
    now = release.flags()[name]
    for flag, then in FLAGS[commit, name].items():
        rule = now.pop(flag)
        assert {**rule, "choices": then["choices"]} == then, flag
        assert not rule["choices"] or (then["choices"] and {*then["choices"]} <= {*rule["choices"]}), flag
    assert not any(rule["required"] for rule in now.values())


@each(VALUES)
def test_a_released_pickle_opens_whole(commit, name, tmp_path):
    thing = stored(commit, name)
    assert type(thing).__name__ == name.partition("-")[0]
    assert list(getattr(thing, "_fields", ())) == FIELDS.get((commit, name), [])
    expected = VALUES[commit, name]
    if name in ("CollisionCost", "SelfCollisionCost"):
        # Their first error has been corrected. The rest is as recorded, and a new cost gives the whole.
        (_, errors), fresh = expected[0], release.objects(tmp_path)[name]
        assert thing.error()[0, 1:].tolist() == pytest.approx(errors["values"][0][1:], abs=1e-6)
        expected = release.values(fresh)
    assert_values(release.values(thing), expected)
    assert_values(release.values(pickle.loads(pickle.dumps(thing))), expected)


@pytest.mark.parametrize(("name", "held"), [("MeshIndex-frozen", "verts"), ("PointIndex-frozen", "points")])
def test_a_frozen_index_opens_frozen(name, held):
    index = stored("ec9d794", name)
    getattr(index, held).zero_()
    assert_values(release.values(index), VALUES["ec9d794", name])


# Released pickles hold these private paths, which therefore have to stay.
PINNED = {
    "geomtaichi.theseus.hooks _robust_blocks",
    "geomtaichi.theseus.autodiff _forward_mode",
    "geomtaichi.theseus.autodiff _reverse_twice",
}


@each(VALUES)
def test_a_new_pickle_names_no_more_private_paths(commit, name):
    codes = pickletools.genops(pickle.dumps(stored(commit, name), 2))
    ours = {text for code, text, _ in codes if code.name == "GLOBAL" and text.startswith("geomtaichi")}
    assert ours and {text.split()[0] for text in ours - PINNED} <= set(release.MODULES)
