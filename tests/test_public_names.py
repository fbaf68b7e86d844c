"""docs/reference.md is the list of what is promised, so it must match the code both ways."""

import re
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import pytest

from tunefork import tune

PAGE = (Path(__file__).resolve().parent.parent / "docs/reference.md").read_text()
LISTED = {}
for module, names in re.findall(r"^\| `(tunefork[\w.]*)` \| (.*?) \|", PAGE, re.MULTILINE):
    LISTED.setdefault(module, set()).update(re.findall(r"`(\w+)`", names))


@pytest.mark.parametrize("name", LISTED)
def test_a_module_exports_just_what_the_reference_lists(name):
    module = import_module(name)
    assert set(module.__all__) == LISTED[name]
    assert all(hasattr(module, each) for each in LISTED[name])


@pytest.mark.parametrize("config", [tune.TuneConfig, tune.RunConfig])
def test_every_option_is_in_the_reference(config):
    table = PAGE.partition(f"| `{config.__name__}` | Default")[2].partition("\n\n")[0]
    listed = {name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])}
    assert listed == {each.name for each in fields(config)}
