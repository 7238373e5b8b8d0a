"""Draw the manual's figures from the code on its pages: `python docs/figures.py [page.md ...]`.

A figure is a `python` block that draws with Matplotlib, followed by `![what it shows](figures/NAME.png)`.
Each file records a digest of the code that drew it, so that a test can tell when it has gone stale.
"""

import contextlib
import doctest
import hashlib
import io
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
from PIL import Image, PngImagePlugin

from jaxconf.plot._style import COLOURS

DOCS = Path(__file__).resolve().parent
BLOCK = r"(?ms)^```(python|pycon)\n(.*?)^```\n(?:\n!\[[^\]]+\]\((figures/[\w-]+\.png)\))?"
STYLE = {
    "axes.prop_cycle": plt.cycler(color=COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.constrained_layout.use": True,
    "figure.figsize": (6.4, 3.4),
    "font.size": 11,
}


class Block(NamedTuple):
    language: str
    code: str
    figure: Path | None
    digest: str  # of the page's `python` blocks, up to this one


def blocks(page):
    so_far = hashlib.sha256()
    for language, code, figure in re.findall(BLOCK, page.read_text(encoding="utf-8")):
        if language == "python":
            so_far.update("".join(code.split()).encode())
        yield Block(language, code, DOCS / figure if figure else None, so_far.hexdigest()[:16])


def data_files(page):
    """The names of the data sets that a page reads. They come from the folder JAXCONF_DATA."""
    return re.findall(r'read_csv\("([\w.]+)"', page.read_text(encoding="utf-8"))


def run(page, on_figure):
    """Run a page's blocks in order, check what they print, and pass each figure's block to `on_figure`."""
    names = {"__name__": "__main__"}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), plt.rc_context(STYLE):
        for name in data_files(page):
            shutil.copy(Path(os.environ["JAXCONF_DATA"]) / name, name)
        for block in blocks(page):
            if block.language == "python":
                exec(compile(block.code, page.name, "exec"), names)
            else:
                examples = doctest.DocTestParser().get_doctest(block.code, names, page.name, None, 0)
                assert not doctest.DocTestRunner().run(examples, clear_globs=False).failed
                names = examples.globs
            if block.figure:
                assert len(plt.get_fignums()) == 1, f"The block of {block.figure.name} must draw one figure."
                on_figure(block)
            plt.close("all")


def save(block):
    """With a palette, a file takes a third of the room."""
    plt.savefig(drawn := io.BytesIO(), dpi=130)
    (info := PngImagePlugin.PngInfo()).add_text("digest", block.digest)
    image = Image.open(drawn).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
    image.save(block.figure, optimize=True, pnginfo=info)


def recorded_digest(figure):
    with Image.open(figure) as image:
        return image.info.get("digest")


if __name__ == "__main__":
    plt.switch_backend("Agg")
    for page in [Path(name).resolve() for name in sys.argv[1:]] or sorted(DOCS.glob("*.md")):
        if any(block.figure for block in blocks(page)):
            run(page, save)
