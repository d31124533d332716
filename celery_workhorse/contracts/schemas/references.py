"""Finding the subschema that a reference means, among local files. Nothing is ever fetched.

The ``referencing`` library gives only a target's value. A bundle also needs the target's file and place, for
its name in ``$defs`` and for errors, and accepts some references that the library refuses.
"""

import itertools
import os
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from celery_workhorse.contracts.errors import ContractDefinitionError
from celery_workhorse.contracts.schemas import documents, drafts
from celery_workhorse.contracts.schemas.documents import Document, Place
from celery_workhorse.contracts.schemas.drafts import Draft
from celery_workhorse.contracts.schemas.limits import MAX_SEARCHED_FILES

_SUFFIXES = (".json", *documents.YAML_SUFFIXES)

# The ids of the files that have been searched, so that each version of each task does not parse them again.
_ids_of_file: dict[tuple[Path, int, int, int, Draft], frozenset[str]] = {}


class Resolver:
    """The documents of one bundle. ``draft`` and ``search`` are the options of ``Schema``."""

    def __init__(self, contents: Any, path: Path | None, draft: Draft | None, search: Sequence[Path]) -> None:
        self._forced_draft = draft
        self._search = search
        self._first_dialect = drafts.named_by(_dialect(contents))
        self.names_a_draft = bool(draft or self._first_dialect)
        self.first = self._document(contents, path, drafts.DEFAULT)
        self._documents: dict[tuple[Path | str | None, Draft], Document] = {}
        self._resources: dict[tuple[Document, str, str], Place] = {}
        self._indexes: dict[tuple[Path, bool, Draft], dict[str, list[Path]]] = {}
        self._unreadable: list[str] = []

    def resolve(self, origin: Place, keyword: str, reference: object) -> Place:
        """The target of the reference, which stands under ``keyword`` in the subschema at ``origin``."""
        at = origin.below(keyword)
        if not isinstance(reference, str):
            raise at.refusal("a reference must be a string. In YAML, put it in quotes: # starts a comment.")
        address, _, fragment = reference.partition("#")
        resource = Place(origin.document, origin.resource.steps)
        if address:
            key = (origin.document, origin.resource.uri, address)
            if key not in self._resources:
                self._resources[key] = self._find_resource(at, address)
            resource = self._resources[key]
        target = resource.find(unquote(fragment)) or resource.find(fragment)
        if target is None and not address:
            # Generators give ids to subschemas, and still write pointers from the top of the file.
            target = origin.document.root.find(unquote(fragment))
        if target is None or not isinstance(target.contents, dict | bool):
            where = f" in {resource.document.path}" if address and resource.document.path else ""
            raise at.refusal(f"{reference!r} leads to no subschema{where}. Correct the part after the #.")
        return target

    def _find_resource(self, at: Place, address: str) -> Place:
        here, draft = at.document, at.resource.draft
        uri = documents.join(at.resource.uri, address)
        if uri in here.ids:
            return here.ids[uri]
        try:
            urlsplit(uri), urlsplit(address), urlsplit(at.resource.uri)
        except ValueError as error:
            raise at.refusal(f"{address!r} is not a valid reference: {error}.") from None
        for path in _paths_beside(at, address, uri):
            if os.path.isfile(os.path.abspath(path)):
                return self._open(path, draft).root
        if metaschema := self._metaschema(uri):
            return metaschema.root
        for document in (self.first, *self._documents.values()):
            if uri in document.ids:
                return document.ids[uri]
        found = self._by_id(at, (uri, address)) or self._by_path_under_search(uri, address, draft)
        if found := found or here.ids.get(address):
            return found
        unreadable = f" One file could not be searched, {self._unreadable[0]}" if self._unreadable else ""
        named = repr(address) if uri == address or uri.startswith("file:") else f"{address!r} ({uri})"
        raise at.refusal(
            f"no file has the path or the $id {named}, and nothing is ever fetched. Correct the "
            f'reference, or save that schema in a folder and use Schema(..., search=["FOLDER"]).{unreadable}'
        )

    def _by_id(self, at: Place, names: Sequence[str]) -> Place | None:
        draft = at.resource.draft
        beside = [(file.path.parent, False) for file in (at.document, self.first) if file.path]
        for name, (folder, deep) in itertools.product(names, [*beside, *((p, True) for p in self._search)]):
            paths = self._index(folder, deep, draft).get(name, [])
            # A file whose own id it is comes before files that embed a copy.
            places = [self._open(path, draft).ids[name] for path in paths]
            places = [place for place in places if not place.steps] or places
            for other in places[1:]:
                if other.contents != places[0].contents:
                    raise at.refusal(
                        f"both {places[0].document.path} and {other.document.path} have the id {name!r}. "
                        "Change one of the ids, or refer to the file by its path."
                    )
            if places:
                return places[0]
        return None

    def _by_path_under_search(self, uri: str, address: str, draft: Draft) -> Place | None:
        """Takes a search folder as a copy of the site that the URI names, or of a folder of that site."""
        whole = unquote(urlsplit(uri).path)
        steps = whole.strip("/").split("/")
        is_relative = not urlsplit(address).scheme and not address.startswith("/")
        exact = ["/".join(steps)] if not uri.startswith("file:") else []
        exact += [unquote(address)] if is_relative else []
        tails = ["/".join(steps[start:]) for start in range(1, len(steps))] if not is_relative else []
        for name, folder in itertools.product([*exact, *tails], self._search):
            if os.path.isfile(folder / name):
                root = self._open(folder / name, draft).root
                own = root.resource.uri
                # The address.json whose id ends in /v1/address.json is no answer to /v2/address.json.
                if name in exact or own.startswith("file:") or own.endswith(whole):
                    return root
        return None

    def _index(self, folder: Path, deep: bool, draft: Draft) -> dict[str, list[Path]]:
        if (folder, deep, draft) not in self._indexes:
            index = self._indexes[folder, deep, draft] = {}
            for path in _schema_files(folder, deep):
                for name in self._ids(path, draft):
                    index.setdefault(name, []).append(path)
        return self._indexes[folder, deep, draft]

    def _ids(self, path: Path, inherited: Draft) -> frozenset[str]:
        """A broken file is passed over, because it may have nothing to do with the schema."""
        try:
            status = path.stat()
            key = (path, status.st_ino, status.st_ctime_ns, status.st_size, inherited)
            if key not in _ids_of_file or self._forced_draft:
                contents = documents.read(path)
                ids = frozenset(Document(contents, path, self._draft_of(contents, inherited)).ids)
                return ids if self._forced_draft else _ids_of_file.setdefault(key, ids)
            return _ids_of_file[key]
        except (ContractDefinitionError, OSError) as error:
            self._unreadable.append(str(error))
            return frozenset()

    def _open(self, path: Path, inherited: Draft) -> Document:
        path = Path(os.path.abspath(path))
        if path == self.first.path:
            return self.first
        if (path, inherited) not in self._documents:
            contents = documents.read(path)
            own = (path, self._draft_of(contents, inherited))
            document = self._documents.get(own) or self._document(contents, path, inherited)
            self._documents[own] = self._documents[path, inherited] = document
        return self._documents[path, inherited]

    def _document(self, contents: Any, path: Path | None, inherited: Draft) -> Document:
        dialect = _dialect(contents)
        if drafts.is_unknown(dialect) and self._forced_draft is None:
            raise documents.refusal(
                path,
                ("$schema",),
                f"{dialect!r} is none of the drafts 4, 6, 7, 2019 and 2020. Say which of them it follows, "
                f"as in Schema(..., draft={drafts.likely_for(contents)}).",
            )
        return Document(contents, path, self._draft_of(contents, inherited))

    def _draft_of(self, contents: Any, inherited: Draft) -> Draft:
        named = drafts.named_by(_dialect(contents))
        if self._forced_draft and named == self._first_dialect:
            return self._forced_draft
        return named or inherited

    def _metaschema(self, uri: str) -> Document | None:
        if urlsplit(uri).hostname not in ("json-schema.org", "www.json-schema.org"):
            return None
        # Imported here, because it reads all its files at import.
        from jsonschema_specifications import REGISTRY

        for known in (f"{scheme}://json-schema.org{urlsplit(uri).path}" for scheme in ("http", "https")):
            if known in REGISTRY and (draft := drafts.named_by(_dialect(REGISTRY.contents(known)))):
                document = Document(REGISTRY.contents(known), None, draft)
                return self._documents.setdefault((known, draft), document)
        return None


def _dialect(contents: Any) -> object:
    return contents.get("$schema") if isinstance(contents, dict) else None


def _paths_beside(at: Place, address: str, uri: str) -> Iterator[Path]:
    """Where the file would be, going by the place of the file that refers to it."""
    written, target, own = urlsplit(address), urlsplit(uri), urlsplit(at.document.root.resource.uri)
    if written.scheme == "file" and not written.netloc and written.path.startswith("/"):
        yield Path(unquote(written.path))
    if at.document.path is None:
        return
    folder = at.document.path.parent
    if written.scheme == "file":
        yield folder / unquote(written.netloc + written.path).lstrip("/")
    elif target[:2] == own[:2] and target.path.startswith("/") and own.path.startswith("/"):
        # Files lie relative to each other as their ids do.
        yield folder / unquote(posixpath.relpath(target.path, posixpath.dirname(own.path)))
    if not written.scheme and not address.startswith("/"):
        yield folder / unquote(address)


def _schema_files(folder: Path, deep: bool) -> list[Path]:
    if not folder.is_dir():
        return [folder]
    found = []
    seen = 0
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if deep and not name.startswith("."))
        seen += len(names) + len(folders)
        if seen > MAX_SEARCHED_FILES:
            raise ContractDefinitionError(
                f"in the folder {folder}: it has more than {MAX_SEARCHED_FILES:,} files to search for an id. "
                "Keep the schemas in a smaller folder."
            )
        found += [Path(parent, name) for name in sorted(names) if name.lower().endswith(_SUFFIXES)]
    return [path for path in found if os.path.isfile(path)]
