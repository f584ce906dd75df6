"""The viewer in Chromium, behind a path prefix and an API key."""

import base64
import io
import json
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image, ImageOps
from playwright.sync_api import expect, sync_playwright
from pydicom import dcmread

from dicoms import dicom
from generated import encoded, fundus, volume
from processes import free_port, serving

SICK = ImageOps.expand(fundus(spot=(0.31, 0.69), side=400), (200, 0, 0, 0))
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def url(models):
    port = free_port()
    with serving(port, "--models", models, MACULENS_API_KEYS="key", MACULENS_ROOT_PATH="/eye"):
        yield f"http://127.0.0.1:{port}/eye/"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser, url):
    faults = []
    with browser.new_context(viewport={"width": 1400, "height": 1000}) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on(
            "request", lambda r: r.url.startswith((url, "data:", "blob:")) or faults.append(r.url)
        )
        page.goto(url)
        yield page
    assert faults == []


def give_key(page):
    expect(page.locator("#key")).to_be_focused()
    page.keyboard.type("key\n")
    expect(page.locator("#progress")).to_be_empty()


def upload(page, files):
    page.set_input_files(
        "#files", [{"name": n, "mimeType": "", "buffer": b} for n, b in files.items()]
    )
    give_key(page)


def test_results_are_listed_most_urgent_first_and_names_stay_text(page):
    name = "<img src=x onerror=alert(1)>"
    dark = encoded(SICK.point(lambda level: level // 8))
    upload(
        page,
        {
            "well": encoded(fundus()),
            "bad": b"text",
            "dark": dark,
            name: encoded(SICK),
            "oct": dicom(volume("x")),
        },
    )
    expect(page.locator("#list span")).to_have_text(["oct", name, "bad", "dark", "well"])
    expect(page.locator("#verdict h2")).to_contain_text("Refer urgently")
    page.get_by_role("button", name="dark").press("Enter")
    expect(page.locator("#verdict")).to_contain_text("Too dark. Retake it.")
    expect(page.locator("#findings")).to_be_empty()


def turned_jpeg():
    exif = Image.Exif()
    exif[274] = 6
    return encoded(SICK.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)


@pytest.mark.parametrize("data", [turned_jpeg(), dicom(SICK)], ids=["turned_jpeg", "dicom"])
def test_the_map_stays_on_its_lesion_when_zoomed(page, data):
    def centre(is_mark):
        pixels = np.asarray(Image.open(io.BytesIO(page.locator("#stage").screenshot())), int)
        return np.median(
            np.argwhere(is_mark(pixels[..., 0], pixels[..., 1], pixels[..., 2])), axis=0
        )

    upload(page, {"eye": data})
    page.locator("#stage").press("+")
    assert page.locator("#stage").get_attribute("viewBox").split()[2] == "400"
    page.locator("#fade").fill("1")
    drawn = centre(lambda red, green, blue: (blue - red > 60) & (green > 150))
    page.locator("#fade").fill("0")
    spot = centre(lambda red, green, blue: (green > 220) & (blue < 160))
    assert drawn == pytest.approx(spot, abs=8)


def test_a_volume_opens_on_its_lesion_and_slides(page):
    upload(page, {"volume": dicom(volume(".....xx....."))})
    expect(page.locator("#suspicious")).to_contain_text("6, 7.")
    expect(page.locator("#stage g image")).to_have_count(1)
    page.locator("#frame").press("Home")
    expect(page.locator("#frame-label")).to_contain_text("B-scan 1 of 12")
    expect(page.locator("#stage g image")).to_have_count(0)


def test_what_is_taken_away_matches_the_page(page, tmp_path):
    name, data = "it's $(an) eye", dicom(SICK)
    upload(page, {name: data})
    saved = []
    for button in ("Save JSON", "Save DICOM report"):
        with page.expect_download() as download:
            page.get_by_role("button", name=button).click()
        saved.append(download.value.path())
    assert dcmread(saved[1]).Modality == "SR"
    (tmp_path / name).write_bytes(data)
    command = "MACULENS_KEY=key; " + page.locator("#curl").text_content()
    reply = subprocess.run(["sh", "-c", command], cwd=tmp_path, capture_output=True, check=True)
    assert json.loads(reply.stdout) == json.loads(saved[0].read_text())
    page.emulate_media(media="print")
    expect(page.locator("#verdict")).to_be_visible()
    expect(page.locator("#pick")).to_be_hidden()


@pytest.mark.parametrize(
    "event",
    [
        "new DragEvent('drop', {dataTransfer: data})",
        "new ClipboardEvent('paste', {clipboardData: data})",
    ],
)
def test_a_dropped_or_pasted_image_fits_a_narrow_screen(page, event):
    page.set_viewport_size({"width": 360, "height": 700})
    page.evaluate(
        f"""text => {{
            const data = new DataTransfer();
            data.items.add(new File([Uint8Array.from(atob(text), c => c.charCodeAt(0))], "eye"));
            document.dispatchEvent({event});
        }}""",
        base64.b64encode(encoded(SICK)).decode(),
    )
    give_key(page)
    expect(page.locator(".histogram")).to_have_count(4)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_model_that_cannot_explain_says_so(page):
    upload(page, {"eye": encoded(SICK)})
    page.get_by_label("Deep Taylor").click()
    expect(page.locator("#progress")).to_contain_text("no relevance graph")
    expect(page.get_by_label("Deep Taylor")).not_to_be_checked()


def test_the_api_page_needs_no_other_host(page, url):
    page.goto(url + "docs")
    expect(page.get_by_text("/v1/analyze/batch").first).to_be_visible()
