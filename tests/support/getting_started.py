"""Does what docs/getting-started.md says, with the text that the page has."""

import re
import subprocess

from tests.support.site import ROOT, Process

_STEPS = re.compile(r"def migrate.*return payload\n", re.DOTALL)


def follow_getting_started(folder, environment):
    """The environment has the URL of a running database."""
    page = (ROOT / "docs" / "getting-started.md").read_text()
    environment = {**environment, "PYTHONDONTWRITEBYTECODE": "1"}

    def blocks(language):
        return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)

    def shell(line, code=0):
        done = subprocess.run(line, shell=True, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout

    first, broken, completed, with_contract = blocks("python")
    _, lock, (check,), (scaffold,), deploy = (block.splitlines() for block in blocks("sh"))
    module, contract, app = folder / "billing.py", folder / "charge_contract.py", first.partition("@app")[0]
    module.write_text(first)
    _, task_id, listing = map(shell, lock)
    assert task_id.strip() in listing

    module.write_text(app + broken)
    assert shell(check, code=1) == blocks("text")[0]
    shell(scaffold)
    contract.write_text(_STEPS.sub(_STEPS.search(completed)[0], contract.read_text()))
    module.write_text(app + with_contract)

    shell(deploy[0])
    shell(check)
    assert f"`{shell(deploy[1]).strip()}`" in page
    worker = Process(deploy[2].split(), environment, folder / "worker.log", cwd=folder)
    try:
        worker.wait_for_log("charged ada 500 cents in EUR")
    finally:
        worker.stop()
