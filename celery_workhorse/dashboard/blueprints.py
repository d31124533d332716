"""The two sets of routes, which the modules beside this one fill."""

import flask

# None of these changes anything.
pages = flask.Blueprint("pages", __name__)

# The routes behind the buttons. Names are sent in the query, because forms rewrite line breaks.
actions = flask.Blueprint("actions", __name__)
