"""An app with django-celery-beat, whose tables outlast a process."""

import django
from django.conf import settings
from django.core.management import call_command

from tests.system.beat import tasks


def register(app):
    settings.configure(
        INSTALLED_APPS=["django_celery_beat"],
        DATABASES={
            "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{app.conf.test_folder}/beat.db"}
        },
        USE_TZ=True,
    )
    django.setup()
    call_command("migrate", verbosity=0)
    tasks.register(app)
