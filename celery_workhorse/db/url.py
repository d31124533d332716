"""``workhorse://`` URLs: libpq's URIs under another scheme."""

import re
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from celery_workhorse.db.errors import ConfigurationError

SCHEME = "workhorse://"

# A password with an "@" or a "/" that was not escaped is still a password.
_USER_PASSWORD = re.compile(r"^([^:/]+://[^:/?]*):(?:[^/]*|(?!\d+[/,?])[^@]*)@")
_QUERY_SECRET = re.compile(r"(?<=[?&])((?:ssl)?password|oauth_client_secret|scram_\w+_key)=([^&]*)")


def is_workhorse_url(url: object) -> bool:
    return isinstance(url, str) and url.startswith(SCHEME)


def mask(url: str, replacement: str = "**") -> str:
    """The URL with no secret in it, for banners and logs."""
    url = _QUERY_SECRET.sub(lambda found: f"{found[1]}={replacement}", url)
    return _USER_PASSWORD.sub(lambda found: f"{found[1]}:{replacement}@", url)


def login_of(url: str) -> list[str | None]:
    """The server and the role."""
    return list(map(connection_parameters(url).get, ("host", "hostaddr", "port", "user", "service")))


def connection_parameters(url: str) -> dict[str, str]:
    """The libpq parameters that the URL sets. ``PG*`` variables fill in the rest at connect time."""
    if not is_workhorse_url(url):
        raise ConfigurationError(f"The URL must start with {SCHEME}, as in {SCHEME}user@host/database.")
    try:
        parsed = conninfo_to_dict("postgresql://" + url.removeprefix(SCHEME))
    except psycopg.ProgrammingError as error:
        # libpq quotes the offending text, which may be the password.
        named = re.search(r'invalid URI query parameter: "\w+"', str(error))
        cause = named[0] if named else str(error).partition('"')[0].strip(": \n")
    else:
        parameters = {name: str(value) for name, value in parsed.items()}
        if all(port.isdigit() for port in parameters.get("port", "").split(",") if port) and (
            "@" not in unquote(parameters.get("host", ""))[1:]
        ):
            return parameters
        cause = "its host or port is malformed"
    raise ConfigurationError(
        f"The {SCHEME} URL is not valid: {cause}. "
        "Percent-encode any of @ : / ? & % in a user name or password."
    )
