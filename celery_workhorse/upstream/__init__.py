"""Every reach into a private part of Celery or Kombu, each with its reason."""
