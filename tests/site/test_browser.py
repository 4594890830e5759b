API = "api/generated/torchrl_modules_ref."

INK = """async image => {
    await image.decode();
    const pen = new OffscreenCanvas(100, 100).getContext("2d");
    pen.drawImage(image, 0, 0, 100, 100);
    const pixels = pen.getImageData(0, 0, 100, 100).data;
    return pixels.filter((red, i) => i % 4 == 0 && Math.abs(red - pixels[i + 2]) > 30).length;
}"""


def test_every_script_shows_a_plot_with_something_drawn_in_colour(page, site, pytestconfig):
    scripts = pytestconfig.rootpath.glob("gallery/*/*.py")
    for path in ["scores.html", *(f"gallery/{x.parent.name}/{x.stem}.html" for x in scripts)]:
        page.goto(path)
        plots = page.locator("img.sphx-glr-single-img, img.sphx-glr-multi-img, img.plot").all()
        assert plots, path
        assert all(plot.evaluate(INK) > 0 for plot in plots), path


def test_the_note_on_a_shorter_run_follows_the_full_runs(page):
    page.goto("gallery/training/ppo_mujoco.html")
    text = page.locator("article").inner_text()
    assert text.index("3 full runs") < text.index("The output below is from a shorter run")


def test_a_difference_opens_to_its_example(page):
    page.goto("differences.html")
    line = page.locator("details.example").first
    assert not line.locator("pre").first.is_visible()
    line.locator("summary").click()
    assert "TypeError" in line.locator("pre").first.inner_text()


def test_the_table_of_absent_names_is_open_and_can_be_searched(page):
    page.goto("coming_from_torchrl.html")
    rows, box = page.locator("div.filtered tbody tr:visible"), page.get_by_label("Find a name")
    assert rows.count() > 40
    box.fill("braxenv")
    assert rows.count() == 1
    assert "GymWrapper" in rows.inner_text()
    box.fill("NoSuchName")
    assert page.get_by_text("No row has that name.").is_visible()


def test_each_part_is_one_click_away(page):
    page.goto(f"{API}objectives.SACLoss.html")
    shown = {link.inner_text() for link in page.locator(".sidebar-tree .toctree-l1 > a").all()}
    parts = {"Losses", "API reference", "Gallery", "Performance", "Formats", "Architecture"}
    assert parts <= shown
