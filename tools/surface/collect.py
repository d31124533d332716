"""``python -m tools.surface.collect URL FILE`` writes the surface of the package that it imports."""

import sys
from pathlib import Path

from tools.surface import from_code, from_database

url, target = sys.argv[1:]
facts = {
    *from_code.python_names(),
    *from_code.transport_options(),
    *from_code.packaging(),
    *from_code.fixtures(),
    *from_code.commands(from_code.entry_point("celery.commands")),
    *from_code.options_of_celerys_commands(),
}
with from_database.app_in_use(url) as app:
    families = from_database.metric_families(app)
    facts.update(
        from_code.settings(metrics={one.name for family in families for one in (family, *family.samples)}),
        from_database.metrics(families),
        from_database.json_fields(app),
        from_database.routes(app),
        from_database.sql(app),
    )
Path(target).write_text("\n".join(facts), "utf-8")
