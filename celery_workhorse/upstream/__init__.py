"""All uses of Celery's and Kombu's private parts. ``patches.py`` lists what is changed in them."""
