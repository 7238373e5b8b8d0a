"""What MkDocs needs beyond this folder: the README, the notebooks, a linked reference, and formulas."""

import html
import json
import re
from pathlib import Path

import griffe
from latex2mathml.converter import convert
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted(f"notebooks/{path.name}" for path in ROOT.glob("notebooks/*.ipynb"))
MODULES = {path.stem for path in ROOT.glob("jaxconf/[a-z]*")}

# Each section of reference.md becomes a page, with the docstrings of the names that it lists.
_, *_parts = re.split(r"(?m)^## (.*)\n", (ROOT / "docs/reference.md").read_text(encoding="utf-8"))
SECTIONS = dict(zip(_parts[::2], _parts[1::2], strict=True))
NAMES = {title: re.findall(r"`([\w.]+)`", text) for title, text in SECTIONS.items()}
PUBLIC = {name for names in NAMES.values() for name in names}
# A class needs no module in front of it.
TARGETS = {name.rpartition(".")[2]: name for name in PUBLIC if not name.islower()} | {n: n for n in PUBLIC}

# A code block, a heading or a link, which stay as they are; or `name`, `name(...)` or `option=name(...)`.
MENTION = re.compile(
    r"(?m)^```(?s:.*?)^```|^#.*|\[[^\]\n]*\]\([^)]*\)|`(?:\w+=)?(?P<name>[\w.]+)(?:\([^`]*\))?`|`[^`]*`"
)


def reference_page(title):
    return f"reference/{re.sub(r'[^a-z]+', '-', title.lower())}.md"


def notebook_title(path):
    cell = json.loads((ROOT / path).read_text(encoding="utf-8"))["cells"][0]
    return cell["source"][0].strip("# \n").replace("`", "")


def on_config(config):
    reference = [{"All names": "reference.md"}, *({title: reference_page(title)} for title in SECTIONS)]
    config.nav += [{"Notebooks": [{notebook_title(p): p} for p in NOTEBOOKS]}, {"Reference": reference}]


@event_priority(100)  # before the plugin that renders notebooks
def on_files(files, config):
    for path in [*NOTEBOOKS, "LICENSE", "CHANGELOG.md"]:
        files.append(File(path, str(ROOT), config.site_dir, config.use_directory_urls))
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "index.md", content=readme.replace("](docs/", "](")))
    for title, text in SECTIONS.items():
        entries = (
            f"::: jaxconf.{name}" + "\n    options: { members: false }" * (name in MODULES)
            for name in NAMES[title]
        )
        content = "\n\n".join([f"# {title}", text, *entries])
        files.append(File.generated(config, reference_page(title), content=content))


def on_page_markdown(markdown, *, page, **_):
    if page.file.src_uri == "CHANGELOG.md":  # it names calls that are gone, which cannot be linked
        return markdown
    return MENTION.sub(linked, markdown.replace("](../", "]("))


def linked(mention):
    """A public name or one of its methods becomes a link. The build fails if the reference lacks it."""
    name = mention["name"] or ""
    owner = name.rpartition(".")[0]
    if name in TARGETS:
        return f"[{mention[0]}][jaxconf.{TARGETS[name]}]"
    if owner in TARGETS and owner not in MODULES:
        return f"[{mention[0]}][jaxconf.{TARGETS[owner]}{name.removeprefix(owner)}]"
    return mention[0]


def on_env(env, *, files, **_):
    """The plugin that renders notebooks cuts a title at its first piece of code, so restore the titles."""
    for path in NOTEBOOKS:
        files.get_file_from_path(path).page.title = notebook_title(path)
    return env


def on_page_content(content, **_):
    """Formulas become MathML, which browsers draw without a script or a network."""
    return re.sub(
        r'(?s)<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>',
        lambda found: convert(html.unescape(found[2]), display="block" if found[1] == "div" else "inline"),
        content,
    )


class FenceExamples(griffe.Extension):
    """Show a docstring's `>>>` examples as code."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(
                r"(?ms)^>>> .*?(?=\n\n|\Z)", r"```pycon\n\g<0>\n```", obj.docstring.value
            )
