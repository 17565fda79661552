"""The chat page, in headless Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.pictures import data_url, picture, saved

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script><b>bold</b>'


@pytest.fixture(scope="module")
def browser():
    path = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    if path is None:
        pytest.skip("needs Chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser, server):
    with browser.new_context() as context:
        page, problems, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(server.url)
        yield page
    assert not problems
    assert all(url.startswith("http://127.0.0.1:") for url in urls)


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def replies(page):
    expect(page.locator("#send")).to_be_visible()
    return page.locator(".assistant .content")


def test_a_chat_shows_reasoning_and_where_its_tokens_came_from(server, page):
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Reasoning").select_option("on")
    server.say("Hmm.\n</think>\n\nLike so:\n```python\nprint(1)\n```\nDone.", pause=0.002)
    send(page, "a long question " * 100)
    expect(replies(page).locator("pre")).to_have_text("print(1)")
    expect(page.locator(".reasoning")).to_have_text("Hmm.")
    expect(page.locator(".timing")).to_have_text(re.compile(r"first token [\d,]+ ms · \d+ tok/s"))
    send(page, "And then?")
    expect(replies(page)).to_have_count(2)
    cold, warm = (
        dict(map(str.split, legend.locator("li").all_inner_texts()))
        for legend in page.locator(".legend").all()
    )
    assert list(warm) == ["device", "host", "disk", "computed"]
    assert cold["device"] == "0" and int(warm["device"]) > int(warm["computed"]) > 0
    widths = [
        span.bounding_box()["width"] for span in page.locator(".bar").last.locator("span").all()
    ]
    assert widths[0] / widths[1] == pytest.approx(
        int(warm["device"]) / int(warm["computed"]), rel=0.05
    )


def test_the_cache_view_draws_a_fork_and_a_reply_explains_it(page, locked):
    locked.say("Fine.")
    page.goto(locked.url)
    page.get_by_label("API key").fill("sk-env2")
    page.get_by_role("button", name="Cache").click()
    page.get_by_label("System text").fill("Be brief. " * 30)
    send(page, "a long question " * 30)
    expect(page.locator(".why")).to_contain_text("Matched 0 tokens, started at 0")
    page.get_by_role("button", name="Edit").click()
    page.get_by_label("Edited message").fill("a long question " * 15 + "and another " * 20)
    page.get_by_role("button", name="Resend").click()
    expect(page.locator(".why")).to_contain_text("diverged in message 1")
    tree = page.locator("#cache .device")
    expect(tree.locator("svg")).not_to_have_attribute("height", re.compile("^(0|12)$"))  # One row.
    rows = tree.locator("circle").evaluate_all("dots => dots.map(dot => dot.getAttribute('cy'))")
    assert len(set(rows)) > 1
    assert "question" not in page.locator("#cache").inner_html()


PASTE = """async (box, url) => {
    const bytes = Uint8Array.from(atob(url.split(",")[1]), (c) => c.charCodeAt(0));
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([bytes], "shot.png", { type: "image/png" }));
    box.dispatchEvent(new ClipboardEvent("paste", { clipboardData, cancelable: true }));
}"""


def test_images_are_attached_pasted_and_kept_through_an_edit(server, page, locked):
    server.say("Blind.", cued={"<|vision_end|><|vision_start|>": "Two."})
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Attach image").click()
    files = [saved(picture(seed), "JPEG") for seed in (1, 2)]
    chooser.value.set_files([{"name": "a", "mimeType": "image/jpeg", "buffer": f} for f in files])
    expect(page.locator("#attached img")).to_have_count(2)
    page.get_by_label("Message", exact=True).evaluate(PASTE, pasted := data_url(picture(3)))
    expect(page.locator("#attached img")).to_have_count(3)
    page.get_by_role("button", name="Remove image").first.click()
    send(page, "")
    expect(replies(page)).to_have_text("Two.")
    page.get_by_role("button", name="Edit").click()
    page.get_by_label("Edited message").fill("How many?")
    page.get_by_role("button", name="Resend").click()
    expect(page.locator(".content")).to_have_text(["How many?", "Two."])
    shown = page.locator("img").evaluate_all("all => all.map(i => [i.src, i.naturalWidth])")
    assert shown == [[data_url(files[1], "image/jpeg"), 160], [pasted, 160]]

    page.goto(locked.url)
    page.get_by_label("API key").fill("sk-one")
    page.keyboard.press("Tab")
    expect(page.locator("#status")).to_have_text("tiny-hybrid")
    expect(page.locator("#attach")).to_be_hidden()


def test_markup_stays_text(server, page):
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Reasoning").select_option("on")
    server.say(f"{MARKUP}\n</think>\n\n{MARKUP}\n```\n{MARKUP}\n```")
    send(page, MARKUP)
    expect(replies(page)).to_have_text(MARKUP * 2)
    expect(page.locator(".user .content, .reasoning")).to_have_text([MARKUP] * 2)
    assert page.locator("main :is(img, script, b)").count() == 0


def test_stop_keeps_the_text_so_far_and_frees_the_slot(server, page):
    server.say("and on " * 3000, pause=0.02)
    send(page, "Go")
    expect(page.locator(".assistant .content")).to_contain_text("and on and on")
    page.get_by_role("button", name="Stop").click()
    expect(replies(page)).to_contain_text("and on and on")
    expect(page.locator(".timing")).to_have_text("Stopped")
    server.wait_idle()


def test_edit_and_regenerate_replace_what_follows(server, page):
    server.say(cued={"Alpha?": "A.", "Beta?": "B.", "Gamma?": "C."})
    for count, question in enumerate(("Alpha?", "Beta?"), 1):
        send(page, question)
        expect(replies(page)).to_have_count(count)
    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Edited message").first.fill("Gamma?")
    page.get_by_role("button", name="Resend").click()
    expect(page.locator(".content")).to_have_text(["Gamma?", "C."])
    server.say("Again.", cued={"C.": "The old reply was sent."})
    page.get_by_role("button", name="Regenerate").click()
    expect(page.locator(".content")).to_have_text(["Gamma?", "Again."])


def test_the_page_asks_for_a_key_and_shows_errors(page, locked):
    locked.say("Welcome.")
    page.goto(locked.url)
    expect(page.get_by_label("API key")).to_be_visible()
    send(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("key is missing")
    page.get_by_label("API key").fill("sk-one")
    page.get_by_role("button", name="Regenerate").click()
    expect(replies(page)).to_have_text("Welcome.")
    expect(page.locator("#status")).to_have_text("tiny-hybrid")
