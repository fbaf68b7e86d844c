import re
from pathlib import Path

import pytest

from tunefork._check import check


def projects(table):
    cases = []
    for project in re.split(r"^=== ", Path(__file__).with_name(table).read_text(), flags=re.M)[1:]:
        title, *files = re.split(r"^--- ", project, flags=re.M)
        cases.append(pytest.param(dict(file.split("\n", 1) for file in files), id=title.strip()))
    return cases


def checked(folder, files):
    for name, text in {"pyproject.toml": "", **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return check([folder])


def marks(files, pattern):
    for name, text in files.items():
        for number, line in enumerate(text.split("\n"), 1):
            if match := re.search(pattern, line):
                yield name, number, *match.groups()


@pytest.mark.parametrize("files", projects("mismatched.txt"))
def test_mismatch_is_reported_at_its_line_with_the_closest_name(tmp_path, files):
    outcome = checked(tmp_path, files)
    found = [
        (Path(each.file).relative_to(tmp_path).as_posix(), each.line, each.name, each.suggestion or "-")
        for each in outcome.findings
    ]
    assert found and sorted(found) == sorted(marks(files, r"# fault: (\S+) -> (\S+)"))
    assert outcome.skipped == []


@pytest.mark.parametrize("files", projects("sound.txt"))
def test_sound_or_unresolvable_project_is_silent(tmp_path, files):
    outcome = checked(tmp_path, files)
    assert outcome.findings == []
    assert len(outcome.skipped) == ("probes.py" in files and "class" not in files["probes.py"])
    for file, number, name in marks(files, r"# live: (\S+)"):
        lines = files[file].split("\n")
        lines[number - 1] = lines[number - 1].replace(name, "wrong", 1)
        findings = checked(tmp_path, {**files, file: "\n".join(lines)}).findings
        assert ["wrong" in each.name for each in findings] == [True], name
