"""A Django project's wsgi.py, with the dashboard mounted under a path as the manual shows."""

from django.core.wsgi import get_wsgi_application
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from celery_workhorse.dashboard import create_app

django_application = get_wsgi_application()

from tests.contrib.django_project.tasks import app  # noqa: E402 (it needs Django to be set up)

application = DispatcherMiddleware(django_application, {"/ops/jobs": create_app(app, password="sesame")})
