import pytest
from playwright.sync_api import expect

from benchmarks.rig import wait_for
from tests.scripted_worker import say
from tests.web.page.using import answer, button, fits_its_width, newest_job, send

pytestmark = pytest.mark.slow

CODE = "def f():\n    return '<b>' + " + " + ".join(["'a long line'"] * 9)
MARKDOWN = f"""# Title
Some **bold**, *slanted* and `snake_case_name` text, and 2 * 3 * 4.

1. one
   - inner
2. two

| a | b |
|---|---|
| 1 | 2 |

![seen](https://example.com/a.png) [bad](javascript:alert(1))

```python
{CODE}
```"""
DRAW = """async (text) => {
  const { drawMarkdown } = await import("/page/answer/markdown.js");
  const element = Object.assign(document.createElement("div"), { className: "markdown" });
  document.querySelector("#turns").replaceChildren(element);
  for (let end = 1; end <= text.length; end++) drawMarkdown(element, text.slice(0, end));
  return element.innerHTML.replace(/ (title|target|rel)="[^"]*"/g, "");
}"""
EMPHASIS = {
    "***a***": "<em><strong>a</strong></em>",
    "__a__, _b_ and ~~c~~": "<strong>a</strong>, <em>b</em> and <del>c</del>",
    "*a **b** c*": "<em>a <strong>b</strong> c</em>",
    "**Note:** `a*b*` (*c*)": "<strong>Note:</strong> <code>a*b*</code> (<em>c</em>)",
    "这是**重点**内容": "这是<strong>重点</strong>内容",
    "See https://a.b/_c_/(d).": 'See <a href="https://a.b/_c_/(d)">https://a.b/_c_/(d)</a>.',
    "**https://a.b**": '<strong><a href="https://a.b">https://a.b</a></strong>',
    "([a *b*](https://a.b/c_(d)))": '(<a href="https://a.b/c_(d)">a <em>b</em></a>)',
}
AS_WRITTEN = [
    *(r"C:\a\_b\*.txt", r"\\host\share", r"\[ a_1 * b_1 \]", "src/*/test/*/a.js", "*.txt,*.md"),
    *("2*3*4 and 2**3 or 4**5", "f(*args, **kwargs)", "snake_case_name", "__init__.py"),
    *("self.__dict__", "def __init__(self)", "Name: _____", "~5 to ~10", "слово_и_слово"),
]


def clipboard(page):
    return page.evaluate("() => navigator.clipboard.readText()")


def test_markdown_is_drawn_on_a_phone_loads_nothing_and_can_be_copied(site, page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.set_viewport_size({"width": 340, "height": 680})
    page.goto(site.http.url)
    send(page, say(MARKDOWN))
    expect(answer(page)).to_contain_text("Done")
    drawn = {
        "h3": ["Title"],
        "strong": ["bold"],
        "em": ["slanted"],
        "p code": ["snake_case_name"],
        "ol > li ul > li p": ["inner"],
        "td": ["1", "2"],
        "a": ["seen"],
        "img": [],
        "pre code": [CODE],
    }
    content = answer(page).locator(".content")
    assert {each: content.locator(each).all_text_contents() for each in drawn} == drawn
    assert "monospace" in content.locator("pre").evaluate("(e) => getComputedStyle(e).fontFamily")
    assert fits_its_width(page)
    button(page, "Copy").click()
    wait_for(lambda: clipboard(page) == CODE)
    # As on plain http.
    page.evaluate("() => { navigator.clipboard.writeText = undefined }")
    button(page, "Copy answer").click()
    wait_for(lambda: clipboard(page) == MARKDOWN)


def test_only_paired_marks_are_taken_out_and_a_list_keeps_its_numbers(site, page):
    page.goto(site.http.url)
    wanted = EMPHASIS | {text: text for text in AS_WRITTEN}
    assert {text: page.evaluate(DRAW, text)[3:-4] for text in wanted} == wanted
    in_one_go = DRAW.replace("let end = 1", "let end = text.length")
    assert page.evaluate(in_one_go, "a* " * 100_000) == f"<p>{'a* ' * 100_000}</p>"

    for numbers in (["3.", "2.", "1."], ["9)", "100)", "1999)"]):
        page.evaluate(DRAW, "\n".join(f"{number} item" for number in numbers))
        marks = page.locator("#turns li > span")
        assert [text.strip() for text in marks.all_text_contents()] == numbers
        box, first = marks.last.bounding_box(), marks.first.bounding_box()
        assert box["x"] >= page.locator("#turns").bounding_box()["x"]
        assert box["height"] == first["height"]


def test_a_block_that_is_being_written_keeps_its_scrolling_selection_and_button(site, page):
    def until_it_grows(block):
        length = len(block.text_content())
        wait_for(lambda: len(block.text_content()) > length + 5)

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(site.http.url)
    wide = "| " + " | ".join(["and the"] * 30) + " |\n"
    send(page, "[pace:0.01]" + say(f"{wide}|-|\n" + "| a |\n" * 400))
    table = answer(page).locator(".wide")
    table.evaluate(
        "(e) => { e.scrollLeft = 50; getSelection().selectAllChildren(e.querySelector('th')) }"
    )
    until_it_grows(table)
    assert table.evaluate("(e) => [e.scrollLeft, String(getSelection())]") == [50, "and the"]
    site.http.cancel(newest_job(site.http)["id"])

    button(page, "New chat").click()
    expect(page.locator("#turns")).to_be_empty()
    send(page, "[pace:0.03]" + say("```\n" + "print(1)\n" * 400))
    code = answer(page).locator("code")
    until_it_grows(code)
    button(page, "Copy").hover()
    page.mouse.down()
    until_it_grows(code)
    page.mouse.up()
    wait_for(lambda: clipboard(page).startswith("print"))
    site.http.cancel(newest_job(site.http)["id"])
