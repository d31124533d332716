"""The app of ``releases``, with schedules that django-celery-beat keeps in a database."""

import json

import django
from django.conf import settings
from django.core.management import call_command

from tests.system.contracts import releases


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
    from django_celery_beat.models import IntervalSchedule, PeriodicTask

    often = IntervalSchedule.objects.create(every=1, period="seconds")
    for name, (task, args, headers) in app.conf.test_stored_schedules.items():
        PeriodicTask.objects.create(
            name=name, task=task, interval=often, args=json.dumps(args), headers=json.dumps(headers)
        )
    releases.register(app)
