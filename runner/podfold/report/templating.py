"""The Jinja environment of the report and the dashboard."""

import base64
import hashlib
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from podfold.common.formatting import (
    escape_control_characters,
    format_count,
    format_number,
    format_seconds,
    format_size,
    summarize_error,
)


class InlineAsset(NamedTuple):
    """A style sheet or script that is embedded in the page."""

    text: Markup
    csp_source: Markup  # The Content-Security-Policy hash source that allows exactly `text`.


def render_template(template_name: str, **context: object) -> str:
    return _get_environment().get_template(template_name).render(context)


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_escape_value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["load_asset"] = _load_asset
    environment.filters |= {
        "format_count": format_count,
        "format_number": format_number,
        "format_seconds": format_seconds,
        "format_size": format_size,
        "format_utc_time": _format_utc_time,
        "summarize_error": summarize_error,
    }
    return environment


def _escape_value(value: object) -> object:
    """Escape the control characters in `value`, which a browser would drop or use to reorder text."""
    return escape_control_characters(value) if type(value) is str else value


@cache
def _load_asset(file_name: str) -> InlineAsset:
    data = files(__package__).joinpath("templates", file_name).read_bytes()
    digest = base64.b64encode(hashlib.sha256(data).digest()).decode()
    return InlineAsset(Markup(data.decode()), Markup(f"'sha256-{digest}'"))


def _format_utc_time(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S} UTC"
