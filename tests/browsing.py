"""The viewer in Chromium and in Firefox, behind a path prefix and an API key."""

import base64
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from handmade import FUNDUS, label, write_bundle
from processes import free_port, serving

expect.set_options(timeout=30_000)
# A yellow spot is AMD with drusen and, doubtfully, an urgent lesion. Nothing has the others.
LESIONS = {
    "drusen": label(display="Drusen", priority="routine"),
    "wet": label(display="Wet AMD", priority="urgent"),
    **{f"rare{n}": label(display=f"Rare {n}") for n in range(8)},
}
# For a screenshot in Firefox, Playwright adds the style "body {}", which the page's policy blocks.
SCREENSHOT_STYLE = "sha256-YjaKGiklmzC6wjXA513HAMmzus8VE61XCOT+SmwNZWA="
CLASSES = {n: each | {"display": n.upper()} for n, each in FUNDUS["classes"].items()}


@pytest.fixture(scope="module")
def url(models, tmp_path_factory):
    port, folder = free_port(), tmp_path_factory.mktemp("viewer") / "fundus"
    vocabulary = FUNDUS | {"classes": CLASSES, "lesions": LESIONS}
    weights = [30, 0, 30, 30, 8, *[0] * 8], [-9.5, -5, -9.5, -9.5, -4.6, *[-5] * 8]
    write_bundle(folder, vocabulary=vocabulary, weights=weights)
    settings = {"MACULENS_API_KEYS": "key", "MACULENS_ROOT_PATH": "/eye"}
    with serving(port, "--models", f"{folder},{models / 'oct'}", **settings):
        yield f"http://127.0.0.1:{port}/eye/"


@pytest.fixture(scope="module", params=["chromium", "firefox-esr"])
def browser(request):
    if not (program := shutil.which(request.param)):
        pytest.skip(f"needs {request.param}")
    with sync_playwright() as playwright:
        if request.param == "chromium":
            yield playwright.chromium.launch(executable_path=program)
        else:  # this channel drives an unpatched Firefox, over WebDriver BiDi
            yield playwright.firefox.launch(executable_path=program, channel="moz-firefox")


@pytest.fixture
def page(browser, url):
    faults = []
    with browser.new_context(viewport={"width": 1400, "height": 1000}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: SCREENSHOT_STYLE in str(error) or faults.append(error))
        page.on(
            "request", lambda r: r.url.startswith((url, "data:", "blob:")) or faults.append(r.url)
        )
        page.goto(url)
        yield page
    assert not faults, faults


def settled(page):
    expect(page.locator("#list li").first).to_be_visible()
    expect(page.locator("#progress")).to_be_empty()


def give_key(page):
    expect(page.locator("#key")).to_be_focused()
    page.keyboard.type("key\n")
    expect(page.locator("#list")).not_to_contain_text("Not analysed")
    settled(page)


def choose(page, files, field="#files"):
    page.set_input_files(
        field, [{"name": n, "mimeType": "", "buffer": b} for n, b in files.items()]
    )


def upload(page, files):
    choose(page, files)
    give_key(page)


def saved(page, button):
    """What the button hands to the browser as a download: its name and its bytes."""
    page.evaluate(
        """() => {
            const make = URL.createObjectURL;
            window.download = new Promise((done) => {
                let blob;
                URL.createObjectURL = (made) => make((blob = made));
                HTMLAnchorElement.prototype.click = function () {
                    const reader = new FileReader();
                    reader.onload = () => done([this.download, reader.result]);
                    reader.readAsDataURL(blob);
                };
            });
        }"""
    )
    page.get_by_role("button", name=button).click()
    name, address = page.evaluate("window.download")
    return name, base64.b64decode(address.rpartition(",")[2])
