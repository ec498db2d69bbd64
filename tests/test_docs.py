import re
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

from edge_agent.cli.main import app
from edge_agent.readers.levels import read_levels
from edge_agent.readers.settings import read_toml
from edge_agent.settings import Settings, normalised, resolve
from edge_agent.training.recipe import Recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
            ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_options_in_the_docs_exist(page):
    text = page.read_text()
    typed = re.findall(r"`([^`\n]+)`", text) + "".join(text.split("```")[1::2]).splitlines()
    for line in re.findall(r"(?m)^edge-agent (?:--home \S+ )?([a-z][^\n#]*)", "\n".join(typed)):
        command, words = get_command(app), shlex.split(line)
        while words and hasattr(command, "commands"):
            assert words[0] in command.commands, line
            command = command.commands[words.pop(0)]
        known = {name for parameter in command.params for name in parameter.opts} | {"--help"}
        assert {word.split("=")[0] for word in words if word.startswith("--")} <= known, line


def leaves(command, path=()):
    if not hasattr(command, "commands"):
        yield " ".join(path), command
    for name, inner in getattr(command, "commands", {}).items():
        yield from leaves(inner, (*path, name))


def test_the_reference_has_every_command_with_exactly_its_options():
    text = (ROOT / "docs/commands.md").read_text()
    usages = re.findall(r"`([^`]+)`", text)
    of_radios = set(re.findall(r"--[\w-]+", re.search(r"also takes .*", text)[0]))
    for name, command in leaves(get_command(app)):
        own = [usage for usage in usages if f"{usage} ".startswith(f"{name} ")]
        listed = set(re.findall(r"--[\w-]+", " ".join(own)))
        listed |= of_radios if "--rate" in listed and name.startswith("window") else set()
        assert own, name
        assert listed == {each.opts[0] for each in command.params if each.opts[0][0] == "-"}, name


def test_help_marks_a_required_option_plainly(cli, tmp_path):
    assert "  [required]" in cli(tmp_path, "window", "add", "--help")


def test_every_setting_is_documented():
    documented = set(
        re.findall(r"^\| `(\w+\.\w+)` \|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    )
    assert documented == {
        f"{name}.{key}" for name, keys in Settings().model_dump().items() for key in keys
    }


def test_the_examples_load_and_the_example_fleet_shows_the_defaults():
    def settings(name):
        return resolve(normalised(read_toml(ROOT / "configs" / name)), None, name).model_dump()

    assert settings("fleet.toml") == Settings().model_dump() != settings("fashion.toml")
    assert len(read_levels(ROOT / "configs/emcon-levels.toml")) == 4
    for path in (ROOT / "configs/recipes").glob("*.py"):
        assert list(Recipe.from_file(path).build().parameters())
