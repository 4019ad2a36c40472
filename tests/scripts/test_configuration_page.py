from scripts.configuration_page import PAGE, render
from tokenspool.cli import parser_for


def test_the_page_is_what_the_settings_give():
    assert PAGE.read_text() == render(), "docs/reference/configuration.md is stale; run `make docs`"


def test_the_page_has_every_option_of_up():
    flags = {flag for action in parser_for("up")._actions for flag in action.option_strings}
    assert [flag for flag in flags - {"-h", "--help"} if f"| `{flag}" not in render()] == []
