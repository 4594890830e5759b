import html
import re

import pytest

API = "api/generated/torchrl_modules_ref."
KINDS = [
    "index.html",
    "tutorial.html",
    "coming_from_torchrl.html",
    "guides/losses/offline.html",
    "gallery/index.html",
    "gallery/training/sac_pendulum.html",
    "gallery/benchmarks/values.html",
    "api/objectives.html",
    f"{API}objectives.CQLLoss.html",
    "scores.html",
    "performance.html",
]


@pytest.mark.parametrize(
    ("words", "wanted"), [("SACLoss", "objectives.SACLoss"), ("corridor", "recurrent_memory")]
)
def test_search(page, words, wanted):
    page.goto("index.html")
    page.fill("input.sidebar-search", words)
    page.press("input.sidebar-search", "Enter")
    assert wanted in page.locator("ul.search a").first.get_attribute("href")


def copied(page, block):
    block.hover()
    block.locator("button.copybtn").click()
    block.locator("button.copybtn.success").wait_for()
    return page.evaluate("navigator.clipboard.readText()")


@pytest.mark.parametrize(
    ("path", "blocks", "made"),
    [
        ("index.html", ".highlight-pycon", "done"),
        ("tutorial.html", ".highlight-pycon", "terms"),
        (f"{API}objectives.SACLoss.html", ".doctest", "resumed"),
        (f"{API}objectives.TQCLoss.html", ".doctest", "huber"),
        (f"{API}envs.Hash.html", ".doctest", "Hash"),
        ("gallery/concepts/hooks_depth.html", ".highlight-Python", "naive"),
    ],
)
def test_what_the_buttons_copy_runs(page, path, blocks, made, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    page.goto(path)
    code = "\n".join(copied(page, block) for block in page.locator(blocks).all())
    exec(code, names := {"__name__": "__main__"})
    assert made in names


def test_a_copied_command_has_no_prompt(page):
    page.goto("index.html")
    assert copied(page, page.locator(".highlight-console")).startswith("pip install")


FAULTY = """texts => texts.filter(
    text => /<merror|mathcolor="red"/.test(MathJax.tex2mml(text, {display: true}))
)"""


def test_every_equation_of_the_site_is_typeset(page, site):
    pattern = re.compile(
        r'class="math[^>]*>\s*(?:<span class="eqno">.*?</span>)?\\[(\[](.*?)\\[)\]]\s*</', re.S
    )
    texts = {x for file in site.rglob("*.html") for x in pattern.findall(file.read_text("utf-8"))}
    assert len(texts) > 300
    page.goto(f"{API}objectives.SACLoss.html")
    equation = page.locator("div.math mjx-container").first
    equation.wait_for()
    assert equation.bounding_box()["height"] > 30
    planted = [r"\nosuch x", r"\frac{1"]
    assert page.evaluate(FAULTY, [*map(html.unescape, texts), *planted]) == planted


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


def test_a_difference_opens_to_its_example(page):
    page.goto("coming_from_torchrl.html")
    line = page.locator("details.example").first
    assert not line.locator("pre").is_visible()
    line.locator("summary").click()
    assert "TypeError" in line.locator("pre").inner_text()


def test_each_part_is_one_click_away(page):
    page.goto(f"{API}objectives.SACLoss.html")
    shown = {link.inner_text() for link in page.locator(".sidebar-tree .toctree-l1 > a").all()}
    parts = {"Losses", "API reference", "Gallery", "Performance", "Formats", "Architecture"}
    assert parts <= shown


@pytest.mark.parametrize("path", KINDS)
def test_a_page_fits_a_phone(page, path):
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(path)
    page.evaluate("window.MathJax?.startup?.promise")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
