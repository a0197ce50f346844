"""The schedule of a CronMapReduceJob: its scheduled times, and the time placeholders in its job template."""

import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from podfold.common.errors import RefusedError
from podfold.schema.manifests import Manifest
from podfold.schema.status import CronJobSpec

# The macros of batch/v1 CronJob, which cronsim does not support.
_SCHEDULE_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}

# cronsim accepts a sixth field for seconds, but job names have a resolution of one minute.
_CRON_FIELD_COUNT = 5

# Braces that do not match this pattern are preserved.
_PLACEHOLDER_PATTERN = re.compile(r"\{(time|yesterday)(?::([^{}]*))?\}")
_DEFAULT_TIME_FORMAT = "%Y-%m-%d"


def compute_schedule_times(spec: CronJobSpec, now: datetime) -> tuple[datetime, datetime]:
    """Return the last scheduled time at or before `now`, and the first one after it, in UTC.

    Raise RefusedError if `spec.schedule` or `spec.time_zone` is invalid.
    """
    expression = _SCHEDULE_MACROS.get(spec.schedule.strip(), spec.schedule).replace("?", "*")
    local_now = now.astimezone(_load_time_zone(spec))
    try:
        if len(expression.split()) != _CRON_FIELD_COUNT:
            raise CronSimError("Expected 5 fields: minute, hour, day, month and weekday")
        # In the repeated hour at the end of daylight saving time, cronsim's next time may be in the past.
        next_time = next(
            time for time in CronSim(expression, local_now) if time.timestamp() > now.timestamp()
        )
        last_time = next(CronSim(expression, next_time, reverse=True))
    except (CronSimError, StopIteration) as error:
        cause = str(error) or "No date matches it"
        raise RefusedError(f"spec.schedule is not valid ({spec.schedule!r}): {cause}.") from error
    return last_time.astimezone(UTC), next_time.astimezone(UTC)


def render_job_spec(spec: CronJobSpec, raw_job_spec: Manifest, scheduled_time: datetime) -> Manifest:
    """Return `raw_job_spec` with the placeholders in its paths and params expanded for `scheduled_time`."""
    local_time = scheduled_time.astimezone(_load_time_zone(spec))
    times = {"time": local_time, "yesterday": local_time - timedelta(days=1)}

    def expand_placeholders(text: str) -> str:
        return _PLACEHOLDER_PATTERN.sub(
            lambda match: times[match[1]].strftime(match[2] or _DEFAULT_TIME_FORMAT), text
        )

    job_spec = spec.job_template.spec
    expanded_fields = {
        "input": raw_job_spec["input"] | {"paths": list(map(expand_placeholders, job_spec.input.paths))},
        "output": raw_job_spec["output"] | {"path": expand_placeholders(job_spec.output.path)},
        "files": list(map(expand_placeholders, job_spec.files)),
        "params": {name: expand_placeholders(value) for name, value in job_spec.params.items()},
    }
    return raw_job_spec | {name: value for name, value in expanded_fields.items() if value}


def _load_time_zone(spec: CronJobSpec) -> ZoneInfo:
    try:
        return ZoneInfo(spec.time_zone)
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise RefusedError(
            f"spec.timeZone is not known ({spec.time_zone!r}). Expected an IANA name such as Europe/Paris."
        ) from error
