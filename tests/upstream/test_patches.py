"""The table of patches is complete, names real tests, and leaves an app that has not opted in alone."""

import ast
import json
import subprocess
import sys

import pytest

from tests.support.site import ROOT
from tests.upstream import tables


def output_of(module, *arguments):
    command = [sys.executable, "-m", f"tests.upstream.{module}", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_table_lists_exactly_what_the_package_changes_in_celery_and_kombu():
    found = output_of("changed_attributes")
    assert "celery.canvas:group.apply" in found["changed"]
    assert set(found["changed"]) == set(found["listed"])


def test_every_test_that_the_table_names_exists():
    missing = []
    for path, name in {tuple(patch.test.split("::")) for patch in tables.ALL}:
        module = ast.parse((ROOT / "tests" / path).read_text())
        if name not in [node.name for node in module.body if isinstance(node, ast.FunctionDef)]:
            missing.append(f"{path}::{name}")
    assert missing == []


def test_an_unrelated_app_behaves_as_on_stock_celery_and_no_patch_takes_effect_for_it():
    stock, patched = output_of("unrelated_app"), output_of("unrelated_app", "patched")
    assert (stock["loaded"], patched["loaded"]) == (False, True)
    assert patched["seen"] == stock["seen"]
    order = patched["seen"]["order of a group"]
    assert order.index("sent [0]") < order.index("made 4")

    for patch in tables.ALL:
        if not isinstance(patch.when, str):
            answers = {
                target: set(patched["answers"][f"{target} {patch.reason}"]) for target in patch.targets
            }
            if patch.optional:
                answers = {target: given for target, given in answers.items() if given} or answers
            # An empty set means that unrelated_app.py does not reach the target yet.
            assert answers == {target: {False} for target in answers}


@pytest.mark.parametrize(
    "statement",
    [
        "from celery_workhorse import Contract",
        "from celery_workhorse import ContractTask",
        "import pickle; pickle.loads(b'ccelery_workhorse.task.base\\nContractTask\\n.')",
    ],
)
def test_every_way_to_a_contract_applies_its_patches_and_does_not_load_the_broker(statement):
    script = f"""
import sys, celery.result
assert not hasattr(celery.result.AsyncResult, "duplicate")
{statement}
assert celery.result.AsyncResult.duplicate is False
assert not {{"celery_workhorse.broker.transport", "celery_workhorse.worker"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
