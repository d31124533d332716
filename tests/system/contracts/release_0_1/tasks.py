"""Contracts as release 0.1 took them. Never edit or regenerate the files in this folder.

Commit 83057bd wrote ``contracts.lock`` with ``contracts check --lock --update``. ``stored.json`` has the rows
of its two contract tables after ``contracts sync``.
"""

from pathlib import Path

from celery_workhorse import Contract, ContractTask, Version, unchanged

TREE = {
    "$schema": "https://json-schema.org/draft/2020-12/schema#",
    "$id": "https://example.com/tree",
    "$defs": {"a b": {"$anchor": "leaf", "type": ["string", "integer"]}, "unused": {"const": 1.0}},
    "properties": {
        "name": {"$ref": "#leaf", "description": "Größe"},
        "label": {"$ref": "#/$defs/a%20b"},
        "children": {"type": "array", "prefixItems": ({"$ref": "#"},), "items": {"$ref": "#"}},
    },
    "required": ["name"],
}


def register(app):
    trees = Contract(Version(1, payload=TREE, result={}), Version(2, payload=TREE, migrate=unchanged))
    logins = Contract(
        Version("first", payload=Path(__file__).with_name("login#1.json"), sensitive_payload_keys=["pin"])
    )

    @app.task(name="plant", base=ContractTask, contract=trees)
    def plant(name, label=None, children=()): ...

    @app.task(name="login", base=ContractTask, contract=logins)
    def login(user, password, pin=None): ...
