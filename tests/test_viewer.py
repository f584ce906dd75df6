"""The viewer, as a clinic uses it."""

import base64
import csv
import io
import json
import subprocess

import numpy as np
import pytest
from PIL import Image, ImageOps
from playwright.sync_api import expect
from pydicom import dcmread

from browsing import browser, choose, give_key, page, saved, settled, upload, url
from dicoms import dicom
from generated import encoded, fundus, volume

SICK = ImageOps.expand(fundus(spot=(0.31, 0.69), side=400), (200, 0, 0, 0))
WELL = fundus()
STUDIES = "**/v1/analyze/study*"


def of(patient, pixels, side, **elements):
    study = f"1.2.3.{sum(patient.encode())}"
    tags = {"PatientID": patient, "PatientName": "", "StudyInstanceUID": study}
    return dicom(pixels, **tags | elements, ImageLaterality=side)


def drawn_on(page):
    return np.asarray(
        Image.open(io.BytesIO(page.locator(".stage").screenshot(caret="initial"))), int
    )


def titles(page):
    return page.locator("#list strong")


def test_results_are_listed_most_urgent_first_and_names_stay_text(page):
    name = "<img src=x onerror=alert(1)>"
    dark = encoded(SICK.point(lambda level: level // 8))
    files = {"well": encoded(WELL), "dark": dark, name: encoded(SICK)}
    upload(page, files | {"oct": encoded(Image.fromarray(volume("x")[0]))})
    expect(page.locator("#list span")).to_have_text(["oct", name, "dark", "well"])
    expect(titles(page).last).to_have_text("✓ No referral from this image")
    expect(page.locator("#verdict h2")).to_contain_text("Refer urgently")
    page.get_by_role("button", name="Retake dark").press("Enter")
    expect(page.locator("#verdict")).to_contain_text("Too dark. Retake it.")
    expect(page.locator("table")).to_have_count(0)


def test_tags_group_files_into_patients_whose_eyes_stand_side_by_side(page):
    sent = [("A", WELL, "R"), ("B", WELL, "R"), ("C", WELL, "L"), ("A", WELL, "L")]
    files = {str(n): of(*each) for n, each in enumerate([*sent, ("B", SICK, "L")])}
    upload(page, files | {"cut": of("D", WELL, "R")[:-99], "5": of("D", WELL, "L")})
    expect(page.locator("#list span")).to_have_text([f"{p} · 2026-01-02" for p in "BCDA"])
    expect(titles(page)).to_have_text(["! Refer", "↻ Retake", "↻ Retake", "✓ No referral"])
    right, left = (page.get_by_role("region", name=f"{eye} eye") for eye in ("Right", "Left"))
    expect(right.locator("h3")).to_have_text("Right eye: ✓ No referral")
    expect(left.locator("h3")).to_have_text("Left eye: ! Refer")
    assert right.bounding_box()["y"] == left.bounding_box()["y"]
    assert right.bounding_box()["x"] < left.bounding_box()["x"]
    page.get_by_role("button", name="C · ").click()
    page.get_by_label("Eyes expected").select_option("L")
    expect(page.locator("#verdict h2")).to_have_text("✓ No referral")


def test_a_reader_sorts_untagged_files_into_a_patient_and_its_eyes(page):
    upload(page, {"a": encoded(WELL), "b": encoded(fundus(1))})
    page.get_by_label("Move a", exact=True).select_option(index=1)
    expect(titles(page)).to_have_text(["↻ Retake"])
    page.get_by_label("Eye of a").select_option("R")
    page.get_by_label("Eye of b").select_option("L")
    page.get_by_label("Patient ID").press_sequentially("=1+1\n")
    expect(page.locator("#list li")).to_have_text(["✓ No referral=1+1"])
    page.evaluate("document.getElementById('eye-files').click = () => {}")
    page.get_by_role("button", name="Add images of the left eye").click()
    choose(page, {"c": encoded(SICK)}, "#eye-files")
    expect(page.locator("#verdict")).to_contain_text("Left eye: AMD (probability")
    (row,) = csv.DictReader(saved(page, "Save the list")[1].decode("utf-8-sig").splitlines())
    wanted = {"patient": "'=1+1", "action": "refer", "right_eye": "none", "left_eye": "refer"}
    assert wanted.items() <= row.items()
    page.get_by_label("Remove c").click()
    expect(titles(page)).to_have_text(["✓ No referral"])


def test_an_entry_points_to_a_graver_one_of_its_patient_and_a_lone_image_clears_nobody(page):
    files = {side: of("A", WELL, side) for side in "RL"} | {"lone": encoded(WELL)}
    upload(page, files | {"other": of("A", SICK, "L", StudyInstanceUID="1.9")})
    expect(page.locator("#list")).to_contain_text("Another entry for this patient says: refer.")
    rows = csv.DictReader(saved(page, "Save the list")[1].decode("utf-8-sig").splitlines())
    said = {row["files"]: (row["action"], "Another" in row["reason"]) for row in rows}
    assert said == {"other": ("refer", False), "R; L": ("none", True), "lone": ("retake", False)}


def test_the_words_name_what_set_the_action_and_its_doubt(page):
    upload(page, {"eye": encoded(SICK)})
    expect(page.locator("#verdict h2")).to_have_text("! Refer")
    expect(page.locator("#verdict")).to_contain_text("Possible wet AMD (probability")
    expect(page.locator("#result")).not_to_contain_text("None of the assessed")
    expect(page.get_by_role("checkbox", name="AMD", exact=True)).to_be_checked()


def turned_jpeg():
    exif = Image.Exif()
    exif[274] = 6
    return encoded(SICK.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)


@pytest.mark.parametrize("data", [turned_jpeg(), dicom(SICK)], ids=["turned_jpeg", "dicom"])
def test_the_map_stays_on_its_lesion_when_zoomed(page, data):
    def centre(is_mark):
        pixels = drawn_on(page)
        return np.median(
            np.argwhere(is_mark(pixels[..., 0], pixels[..., 1], pixels[..., 2])), axis=0
        )

    upload(page, {"eye": data})
    page.locator(".stage").press("+")
    assert page.locator(".stage").get_attribute("viewBox").split()[2] == "400"
    page.get_by_label("Map strength").fill("1")
    drawn = centre(lambda red, green, blue: (blue - red > 60) & (green > 150))
    page.get_by_label("Map strength").fill("0")
    spot = centre(lambda red, green, blue: (green > 220) & (blue < 160))
    assert drawn == pytest.approx(spot, abs=8)


def test_each_map_has_its_own_colour_and_the_wheel_scrolls_the_page(page):
    upload(page, {"eye": encoded(SICK)})
    page.get_by_text("further findings").click()
    for box in page.locator("table").get_by_role("checkbox").all():
        box.check()
    colours = [each.get_attribute("fill") for each in page.locator(".stage rect").all()]
    assert len(set(colours)) == len(colours) == 13
    turn = (
        "(e, ctrlKey) => "
        "e.dispatchEvent(new WheelEvent('wheel', {deltaY: -9, cancelable: true, ctrlKey}))"
    )
    assert page.locator(".stage").evaluate(turn, False)
    assert not page.locator(".stage").evaluate(turn, True)


def test_a_volume_opens_on_its_deciding_slices_which_a_strip_marks(page):
    upload(page, {"volume": dicom(volume("._...xx....."))})
    expect(page.locator(".marks .deciding")).to_have_count(2)
    expect(page.locator(".marks .deciding[aria-current=true]")).to_have_count(1)
    expect(page.locator(".stage mask")).to_have_count(1)
    page.get_by_title("B-scan 11:").click()
    expect(page.locator(".frame-label")).to_contain_text("B-scan 11 of 12: None of")
    expect(page.locator(".stage mask")).to_have_count(0)


def test_a_stopped_service_can_be_tried_again_and_nothing_is_listed_twice(page):
    upload(page, {"a": encoded(WELL)})
    page.route("**/v1/**", lambda route: route.abort())
    page.get_by_role("button", name="Save PDF").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    files = {"a": encoded(WELL), "b": of("B", WELL, "R"), "c": of("B", WELL, "L")}
    choose(page, files)
    expect(page.locator("#progress")).to_have_text("2 not analysed")
    choose(page, files | {"d": encoded(SICK)})
    expect(page.locator("#progress")).to_have_text("3 not analysed")
    expect(titles(page)).to_have_count(4)
    page.unroute("**/v1/**")
    page.get_by_role("button", name="Try again").click()
    expect(titles(page)).to_have_text(["! Refer", "✓ No referral from this image", "✓ No referral"])


def test_a_silent_service_meets_a_time_limit_or_is_cancelled(page):
    page.evaluate(
        """() => {
            window.fetch = (_, { signal }) => new Promise((_, fail) => (signal.onabort = fail));
            const later = setTimeout;
            window.setTimeout = (f, ms) => (ms >= 60000 ? void (window.due = f) : later(f, ms));
        }"""
    )
    choose(page, {"a": encoded(WELL, "JPEG"), "b": encoded(SICK, "JPEG")})
    page.wait_for_function("() => Boolean(window.due)")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#verdict")).to_contain_text("It was cancelled.")
    page.get_by_role("button", name="Try again").click()
    expect(page.locator("#progress")).to_contain_text("2 to go")
    page.evaluate("window.due()")
    expect(page.locator("#verdict")).to_contain_text("did not answer in time")
    expect(page.locator("#progress")).to_have_text("2 not analysed")


@pytest.mark.parametrize("wrong", ["nope", "kеy"])  # noqa: RUF001
def test_a_wrong_key_is_said_to_be_refused(page, wrong):
    choose(page, {"a": encoded(WELL)})
    page.locator("#key").fill(wrong)
    page.locator("#key").press("Enter")
    expect(page.get_by_text("That key was refused")).to_be_visible()
    give_key(page)


def test_a_verdict_chosen_low_in_the_list_is_in_view(page):
    page.set_viewport_size({"width": 1000, "height": 400})
    upload(page, {f"eye{n}": encoded(fundus(n)) for n in range(12)})
    page.evaluate("scrollTo(0, 9999)")
    page.get_by_role("button", name="eye11").first.click()
    expect(page.locator("#verdict")).to_contain_text("eye11")
    expect(page.locator("#verdict")).to_be_in_viewport(ratio=1)


def test_files_may_move_after_they_are_added(page, tmp_path):
    (folder := tmp_path / "clinic").mkdir()
    for name, image in (("a.jpg", SICK), ("b.jpg", WELL)):
        image.save(folder / name)
    page.set_input_files("#files", sorted(folder.iterdir()))
    give_key(page)
    folder.rename(tmp_path / "done")
    page.get_by_role("button", name="b.jpg").first.click()
    assert drawn_on(page)[..., 0].mean() > 50
    assert saved(page, "Save PDF")[1].startswith(b"%PDF")


def test_a_dropped_folder_gives_its_files(page):
    page.evaluate(
        """text => {
            const bytes = Uint8Array.from(atob(text), (c) => c.charCodeAt(0));
            const file = (name) => ({
                name, isFile: true, fullPath: `/top/in/${name}`,
                file: (f) => f(new File([bytes], name)),
            });
            const folder = (...pages) => ({
                isDirectory: true,
                createReader: () => ({ readEntries: (f) => f(pages.shift() ?? []) }),
            });
            const top = folder([folder([file("a"), file(".DS_Store")], [file("b")])]);
            const items = [{ kind: "file", webkitGetAsEntry: () => top, getAsFile: () => null }];
            document.ondrop({ preventDefault() {}, dataTransfer: { items } });
        }""",
        base64.b64encode(encoded(WELL)).decode(),
    )
    give_key(page)
    expect(page.locator("#list span")).to_have_text(["top/in/a", "top/in/b"])


def test_results_are_not_lost_without_a_warning(page):
    leaving = "dispatchEvent(new Event('beforeunload', {cancelable: true}))"
    assert page.evaluate(leaving)
    upload(page, {"a": encoded(WELL)})
    assert not page.evaluate(leaving)
    expect(page.get_by_role("link", name="API")).to_have_attribute("target", "_blank")


def test_a_view_stays_while_others_load_and_when_the_reader_returns(page):
    upload(page, {"first": encoded(fundus(5))})
    page.evaluate(
        """() => {
            const real = fetch, gate = new Promise((open) => (window.release = open));
            const held = ({ body }) => body.get("file").name === "sick";
            window.fetch = async (to, how) => (held(how) && (await gate), real(to, how));
        }"""
    )
    choose(page, {"well": encoded(WELL, "JPEG"), "sick": encoded(SICK, "JPEG")})
    page.get_by_role("button", name="image well").click()
    page.get_by_label("Zoom in").click()
    page.get_by_text("findings that were looked for").click()
    page.get_by_label("Drusen").check()
    view = page.locator(".stage").get_attribute("viewBox")
    page.evaluate("release()")
    settled(page)
    expect(page.locator(".who")).to_have_text("well")
    for name in ("Refer sick", "image well"):
        page.get_by_role("button", name=name).click()
    expect(page.locator(".stage")).to_have_attribute("viewBox", view)
    expect(page.get_by_label("Drusen")).to_be_checked()


def test_deep_taylor_names_its_class_and_lies_on_top(page):
    upload(page, {"eye": encoded(WELL)})
    page.get_by_label("Explanation").click()
    expect(page.get_by_role("alert")).to_contain_text("no relevance graph")
    expect(page.get_by_label("Explanation")).not_to_be_checked()
    study = json.loads(saved(page, "Save JSON")[1])
    result = study["instances"][0]["result"]
    result["explanation"] = result["classes"]["amd"]["map"] | {"label": "amd"}
    page.route(STUDIES, lambda route: route.fulfill(json=study))
    page.get_by_label("Explanation").click()
    expect(page.get_by_label("raise “AMD”. That was not found")).to_be_checked()
    page.get_by_text("findings that were looked for").click()
    page.get_by_label("Drusen").check()
    expect(page.locator(".stage rect").last).to_have_attribute("fill", "#ff00ff")


def test_what_is_taken_away_matches_the_page(page, tmp_path):
    name, data = "it's $(an), eye;x", dicom(SICK)
    upload(page, {name: data})
    assert dcmread(io.BytesIO(saved(page, "Save DICOM report")[1])).Modality == "SR"
    assert saved(page, "Save PDF")[0] == "Müller_Jürgen_P-4711_2026-01-02.pdf"
    (tmp_path / name).write_bytes(data)
    command = "MACULENS_KEY=key; " + page.locator("#curl").text_content()
    reply = subprocess.run(["sh", "-c", command], cwd=tmp_path, capture_output=True, check=True)
    assert json.loads(reply.stdout) == json.loads(saved(page, "Save JSON")[1])


@pytest.mark.parametrize("event", ["ondrop", "onpaste"])
def test_a_dropped_or_pasted_image_fits_a_narrow_screen(page, event):
    page.set_viewport_size({"width": 320, "height": 700})
    page.evaluate(
        """([event, text]) => {
            const data = new DataTransfer();
            data.items.add(new File([Uint8Array.from(atob(text), c => c.charCodeAt(0))], "eye"));
            document[event]({ preventDefault() {}, dataTransfer: data, clipboardData: data });
        }""",
        [event, base64.b64encode(of("A long name " * 4, SICK, "L")).decode()],
    )
    give_key(page)
    page.get_by_text("further findings").click()
    expect(page.locator("tbody tr")).to_have_count(13)
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_the_api_page_needs_no_other_host_and_gives_a_whole_dicom_report(page, url, tmp_path):
    (scan := tmp_path / "eye.dcm").write_bytes(dicom(SICK))
    page.goto(url + "docs")
    page.evaluate(
        "() => { const f = URL.createObjectURL; URL.createObjectURL = (b) => f(window.blob = b) }"
    )
    page.locator(".opblock-summary-path[data-path='/v1/analyze']").click()
    page.evaluate("ui.preauthorizeApiKey('APIKeyHeader', 'key')")
    page.get_by_role("button", name="Try it out").click()
    page.locator("input[type=file]").set_input_files(scan)
    page.get_by_label("Media Type").first.select_option("application/dicom")
    page.get_by_role("button", name="Execute").click()
    expect(page.get_by_text("Download file")).to_be_visible()
    data = bytes(page.evaluate("async () => [...new Uint8Array(await blob.arrayBuffer())]"))
    assert dcmread(io.BytesIO(data)).PatientName == "Müller^Jürgen"


def test_the_explanation_of_a_possible_finding_does_not_deny_it(page):
    upload(page, {"eye": encoded(WELL)})
    study = json.loads(saved(page, "Save JSON")[1])
    result = study["instances"][0]["result"]
    result["classes"]["amd"]["uncertain"] = True
    result["explanation"] = result["classes"]["amd"]["map"] | {"label": "amd"}
    page.route(STUDIES, lambda route: route.fulfill(json=study))
    page.reload()
    upload(page, {"eye": encoded(WELL)})
    page.get_by_label("Explanation").click()
    expect(page.get_by_label("raise “AMD”. That is possible")).to_be_checked()
