"""Makes a self-contained site of pages that are written to be read on a git host.

Diagrams are drawn during the build, since the theme would load Mermaid from another host. A file of the
repository that a page links to, such as the changelog, becomes a page too.
"""

import re
from pathlib import Path

import mermaidx
from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"

_DIAGRAM = re.compile(r"^```mermaid\n(.*?)^```", re.MULTILINE | re.DOTALL)
_LINKED_PATH = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")
_CODE = re.compile(r"`[^`\n]+`")


def on_files(files, config):
    def add(name, content, inclusion=InclusionLevel.INCLUDED):
        if name in files.src_uris:
            files.remove(files.src_uris[name])
        files.append(File.generated(config, name, content=content, inclusion=inclusion))

    sources = [DOCS / page.src_uri for page in files.documentation_pages()]

    def relink(source, found):
        target = (source.parent / found[0]).resolve()
        if not target.is_file():
            return found[0]  # MkDocs reports it.
        if not target.is_relative_to(DOCS) and target not in sources:
            sources.append(target)
        return _name_on_site(target)

    def draw(source, found):
        name = f"{source.stem}-{found.start()}.svg"
        add(name, mermaidx.render(found[1]).svg())
        return f"![Diagram]({name})"

    # The list grows as links to further files are found.
    for source in sources:
        text = source.read_text("utf-8")
        if source.suffix == ".md":
            text = _LINKED_PATH.sub(lambda found, source=source: relink(source, found), text)
            text = _DIAGRAM.sub(lambda found, source=source: draw(source, found), text)
            # A git host needs this backslash in a table, and MkDocs would show it.
            text = _CODE.sub(lambda found: found[0].replace("\\|", "|"), text)
        else:
            listing = f"````{source.suffix[1:]}\n{text}\n````"
            text = f"---\nsearch: {{exclude: true}}\n---\n# {source.relative_to(ROOT)}\n\n{listing}\n"
        in_manual = source.is_relative_to(DOCS)
        add(_name_on_site(source), text, InclusionLevel.INCLUDED if in_manual else InclusionLevel.NOT_IN_NAV)
    return files


def _name_on_site(path):
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    name = "-".join(path.relative_to(ROOT).parts).removesuffix(".md")
    # MkDocs would take README.md for the home page.
    return "about.md" if name == "README" else f"{name}.md"
