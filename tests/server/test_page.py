"""The playground, in real Chromium."""

import csv
import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import bothways

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="the playground's tests need Chromium on the PATH")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--disable-gpu", "--no-proxy-server"]
        )


@pytest.fixture
def page(browser):
    """At a phone's width. It fails on any script error, dialog, request to elsewhere, or sideways scroll."""
    with browser.new_context(viewport={"width": 360, "height": 700}, color_scheme="dark") as context:
        own, problems = context.new_page(), []
        own.on("pageerror", lambda error: problems.append(error))
        own.on("dialog", lambda dialog: problems.append(dialog.dismiss()))
        own.on(
            "request",
            lambda r: r.url.startswith(("http://127.0.0.1:", "data:", "blob:")) or problems.append(r.url),
        )
        yield own
        assert problems == []
        assert own.evaluate("() => document.documentElement.scrollWidth") <= 360


def test_filling_by_keyboard_alone_keeps_text_as_text(page, served):
    text = "😀<script>alert(1)</script><b> ___{cat|dog} " + "x" * 50
    fills = served.lm.fill(text).fills
    page.goto(served.address)
    page.locator("#text").fill(text)
    page.keyboard.press("Control+Enter")
    expect(page.locator("#result mark")).to_have_text([fill.gaps[0] for fill in fills])
    expect(page.locator("#result .text")).to_have_text([fill.text for fill in fills])
    for _ in range(4 + 2 + 5 + 2):  # the actions, their settings, the examples, and on to the second fill
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#text")).to_have_value(fills[1].text)
    expect(page.locator("#text")).to_be_focused()


def test_words_are_coloured_from_both_sides_and_offer_alternatives(page, served):
    page.goto(served.address)
    page.locator("#text").fill("😀 dog.")
    page.click("#score")
    words = served.lm.score("😀 dog.", effort=1).words
    for side in ("left", "both"):
        expect(page.locator(f"#{side} button")).to_have_text(["😀", "dog."])
        expect(page.locator(f"#{side} button").last).to_have_attribute(
            "title", f"{getattr(words[1], side):.1f} bits"
        )
    expect(page.locator("#left button").first).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    listed = served.lm.score("😀 [[dog]].", alternatives=5, effort=1).spans[0].alternatives
    page.locator("#both button").last.click()
    expect(page.locator("#alternatives button").last).to_contain_text("dog (yours)")
    word, panel = (
        page.locator("#both button").last.bounding_box(),
        page.locator("#alternatives").bounding_box(),
    )
    assert (
        min(abs(panel["y"] - word["y"] - word["height"]), abs(word["y"] - panel["y"] - panel["height"])) < 2
    )
    expect(page.locator("#alternatives")).to_be_in_viewport(ratio=0.99)
    page.locator("#alternatives button").first.click()
    expect(page.locator("#text")).to_have_value(f"😀 {listed[0].word}.")


def test_unmasking_is_shown_pass_by_pass(page, serve, trained):
    served = serve(bothways.load(trained("block")), key="secret")
    expected = served.lm.generate("The dog", per_pass=4, max_tokens=16)
    page.goto(served.address)
    page.locator("#key input").fill("secret")
    page.keyboard.press("Enter")
    page.locator("#pace select").select_option("4")
    page.locator("#text").fill("The dog")
    page.locator("#tokens").fill("16")
    page.evaluate(
        """() => new MutationObserver(() => window.sawMask ||= !!document.querySelector(".mask"))
            .observe(document.body, {childList: true, subtree: true})"""
    )
    page.click("#generate")
    expect(page.locator("#status")).to_have_text(f"{expected.tokens} tokens in {expected.passes} passes.")
    assert page.evaluate("() => window.sawMask")
    assert page.locator(".written").text_content() == "The dog" + expected.text


def test_waiting_stopping_and_errors_are_shown(page, served, held):
    page.goto(served.address)
    page.get_by_role("button", name="a story").click()
    expect(page.locator("#status.waiting")).to_have_text("Generating…")
    page.keyboard.press("Escape")
    expect(page.locator("#status")).to_have_text("Stopped.")
    page.click("#fill")
    expect(page.get_by_role("alert")).to_contain_text("no gap")
    page.route("**/fill", lambda route: route.abort())
    page.locator("#text").fill("A ___")
    page.click("#fill")
    expect(page.get_by_role("alert")).to_contain_text("does not answer")


def test_the_text_survives_accepting_an_example_and_a_reload(page, served):
    text, box = "My own ___{cat|dog} text.", page.locator("#text")
    page.goto(served.address)
    box.select_text()
    page.keyboard.type(text)
    page.click("#fill")
    for replacing in (page.locator("#result button").first, page.get_by_role("button", name="a story")):
        replacing.click()
        expect(box).not_to_have_value(text)
        page.keyboard.press("Control+z")
        expect(box).to_have_value(text)
    page.reload()
    expect(box).to_have_value(text)


def scored(page, bits):
    """The server's answer, so that the values are known."""
    text = " ".join(bits)
    words = [
        {
            "word": word,
            "start": (at := text.index(word)),
            "end": at + len(word),
            "left": left,
            "both": left / 2,
        }
        | {"entropy": 1.0, "rank": 2}
        for word, left in bits.items()
    ]
    page.route(
        "**/score", lambda route: route.fulfill(json={"text": text, "words": words, "both_kind": "estimate"})
    )


def test_scores_have_a_legend_numbers_and_a_table_to_sort_and_download(page, served):
    page.goto(served.address)
    scored(page, {"=one": 17.0, 'tw"o': 31.0, "three": 2.0})
    page.click("#score")
    expect(page.locator("#both button")).to_have_count(3)
    expect(page.locator(".legend")).to_have_text("expected08162432surprising, in bits")
    colours = page.locator("#left button").evaluate_all(
        "all => all.map(one => getComputedStyle(one).backgroundColor)"
    )
    assert len({*colours}) == 3
    expect(page.locator("#left button").first).to_have_attribute("data-bits", "17.0")
    for expected in (["three", "=one", 'tw"o'], ['tw"o', "=one", "three"]):
        page.locator("#numbers").get_by_role("button", name="left").click()
        expect(page.locator("#numbers td:nth-child(2)")).to_have_text(expected)
    with page.expect_download() as saved:
        page.click("#download")
    rows = list(csv.DictReader(saved.value.path().read_text("utf-8-sig").splitlines()))
    assert [(row["word"], row["both"]) for row in rows] == [
        ('tw"o', "15.5"),
        ("'=one", "8.5"),
        ("three", "1"),
    ]


def test_a_word_can_be_chosen_while_both_sides_are_being_scored(page, served):
    waiting = []

    def hold_both_sides(route):
        asked = route.request.post_data_json
        return route.continue_() if asked.keys() & {"left_only", "alternatives"} else waiting.append(route)

    page.goto(served.address)
    page.route("**/score", hold_both_sides)
    page.locator("#text").fill("A dog.")
    page.click("#score")
    page.locator("#left button").last.click()
    following = served.lm.score("A [[dog]].", left_only=True, next=5, effort=1).spans[0].next
    expect(page.locator("#alternatives .text")).to_have_text([one.word for one in following])
    expect(page.locator("#status.waiting")).to_have_text("Scoring…")
    page.keyboard.press("Escape")
    expect(page.locator("#alternatives")).to_be_hidden()
    expect(page.locator("#left button").last).to_be_focused()
    page.locator("#numbers").get_by_role("button", name="#").evaluate("(it) => [it.click(), it.click()]")
    waiting.pop().continue_()
    expect(page.locator("#both button")).to_have_count(2)
    expect(page.locator("#numbers td:nth-child(2)")).to_have_text(["dog.", "A"])


def test_a_gap_that_is_nearly_right_gets_a_hint_without_flags(page, served):
    page.goto(served.address)
    for text, hint in [
        ("The __ barked", "three underscores"),
        ("A ___{2 word", "as in ___{2 word}"),
        ("The ___{2 barked", "as in ___{2}"),
    ]:
        page.locator("#text").fill(text)
        page.keyboard.press("Control+Enter")
        expect(page.locator("#hint")).to_contain_text(hint)
    page.locator("#text").fill("def __init__(self): ___{99}")
    expect(page.locator("#hint")).to_be_hidden()
    page.click("#fill")
    expect(page.get_by_role("alert")).to_contain_text("99 words")
    assert "--" not in page.locator("main").inner_text()


def test_a_long_continuation_shows_its_line_breaks_and_stays_in_view(page, served):
    frames = [{"text": "line\n" * 60, "later": [None, "a\n"]}, {"text": "line\n" * 62, "finish": "length"}]
    asked = []

    def stream(route):
        asked.append(route.request.post_data_json)
        route.fulfill(body="".join(f"data: {json.dumps(frame)}\n\n" for frame in frames))

    page.goto(served.address)
    page.route("**/generate", stream)
    page.locator("#temperature").fill("0.7")
    page.click("#generate")
    expect(page.locator(".written .break")).to_have_count(62)
    assert asked[0]["temperature"] == 0.7
    assert 0 < page.locator(".written .break").last.bounding_box()["y"] < 700 < page.evaluate("scrollY")


def test_each_edit_is_accepted_or_rejected_by_mouse_or_keyboard(page, served):
    edits = [("aud", "and", 2), ("<b>t1me", "<b>time", 6), ("iu", "in", 14)]
    edits = [
        {"was": was, "now": now, "start": at, "end": at + len(was), "probability": 0.9}
        for was, now, at in edits
    ]
    page.goto(served.address)
    page.route(
        "**/correct", lambda route: route.fulfill(json={"input": "😀 aud <b>t1me iu.", "edits": edits})
    )
    page.click("#correct")
    page.locator(".edits button").first.click()
    for key in ("Tab", "Space", "Space", "Tab", "Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#text")).to_have_value("😀 aud <b>time iu.")


def test_a_result_is_withdrawn_when_its_text_changes(page, served):
    page.goto(served.address)
    page.locator("#text").fill("The ___{cat|dog} barked.")
    page.click("#fill")
    expect(page.locator("#result button")).to_have_count(2)
    page.locator("#text").press_sequentially(" Then")
    expect(page.locator("#result button")).to_have_count(0)
    expect(page.locator("#status")).to_contain_text("withdrawn")


def test_a_words_own_entry_changes_nothing(page, served):
    page.goto(served.address)
    page.locator("#text").fill("a x[y[0]] b")
    page.click("#score")
    page.locator("#both button").nth(1).click()
    page.locator("#alternatives button", has_text="(yours)").click()
    expect(page.locator("#status")).to_contain_text("Accepted")
    expect(page.locator("#text")).to_have_value("a x[y[0]] b")


def test_the_gaps_that_were_found_are_shown(page, served):
    page.goto(served.address)
    page.locator("#text").fill(r"C:\Users\___{1}\file is ___{here|there}")
    expect(page.locator("#gaps")).to_contain_text(r"1 gap: ___{here|there}. After one backslash")
    page.locator("#text").fill("___ " * 300)
    page.click("#fill")
    expect(page.get_by_role("alert")).to_contain_text("limit is 8")


def test_continuing_from_the_tokens_field_can_be_scrolled_stopped_and_kept(page, served):
    page.set_viewport_size({"width": 360, "height": 300})
    page.goto(served.address)
    page.locator("#text").fill("The dog")
    for tokens, shown in (
        ("0", page.get_by_role("alert")),
        ("200", page.get_by_role("button", name="Accept")),
    ):
        page.locator("#tokens").fill(tokens)
        page.keyboard.press("Enter")
        expect(shown).to_be_visible()
    page.evaluate("() => scrollTo(0, 0)")
    before = page.locator(".written").text_content()
    expect(page.locator(".written")).not_to_have_text(before)
    assert page.evaluate("() => scrollY") == 0
    page.keyboard.press("Escape")
    expect(page.locator("#status")).to_have_text("Stopped.")
    page.get_by_role("button", name="Accept").click()
    assert len(page.locator("#text").input_value()) > len("The dog")


def test_numbers_stay_whole_on_a_narrow_screen(page, served):
    page.set_viewport_size({"width": 320, "height": 600})
    page.goto(served.address)
    scored(page, {"extraordinarily": 11.73})
    page.click("#score")
    expect(page.locator("#both button")).to_have_count(1)
    lines = "(it) => { const r = new Range(); r.selectNodeContents(it); return r.getClientRects().length }"
    assert page.locator("#numbers td:nth-child(3)").evaluate(lines) == 1
    expect(page.locator("#table")).to_contain_text("each bit halves")
