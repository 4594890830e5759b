import html
import os
import re
from urllib.parse import unquote, urlsplit


def broken_links(site):
    texts = {str(file): file.read_text("utf-8") for file in site.rglob("*.html")}
    anchors = {file: {"", *re.findall(r'\sid="([^"]*)"', text)} for file, text in texts.items()}
    links = {
        (os.path.dirname(file), os.path.basename(file) * link.startswith("#") + link)
        for file, text in texts.items()
        for link in re.findall(r'\s(?:href|src)="([^"]+)"', text)
    }
    for folder, link in sorted(links):
        parts = urlsplit(html.unescape(link))
        if not (parts.scheme or parts.netloc):
            target = os.path.normpath(os.path.join(folder, unquote(parts.path)))
            anchor = unquote(parts.fragment)
            if not os.path.isfile(target) or anchor not in anchors.get(target, {anchor}):
                yield link


def test_no_link_within_the_site_is_broken(site):
    assert list(broken_links(site)) == []


def test_a_missing_page_anchor_or_image_is_found(tmp_path):
    links = ["#top", "a.html#top", "#no", "b.html", "https://example.org"]
    text = '<p id="top"><img src="c.png">' + "".join(f'<a href="{link}">' for link in links)
    (tmp_path / "a.html").write_text(text)
    assert list(broken_links(tmp_path)) == ["a.html#no", "b.html", "c.png"]
