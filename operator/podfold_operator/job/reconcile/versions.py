"""Version skew: job images whose podfold version differs from the operator's."""

import re

from podfold.schema.pod_contract import SPEC_FIELD_BY_ROLE
from podfold.schema.pod_template import ROLES, build_user_template, get_main_container
from podfold.schema.worker_protocol import Role
from podfold_operator.job.pods.status import Pod
from podfold_operator.job.reconcile.state import FailureReason, ObservedState

# The last log line of a coordinator that cannot decode `job.json`, in every version.
_SPEC_ERROR_PATTERN = re.compile(
    r"ValidationError: (?:Object contains unknown field `(?P<field>\w+)`|Invalid enum value (?P<value>'\w+'))"
    r" - at `\$\.(?P<path>spec[\w.]*)`"
)


def find_version_failure(state: ObservedState) -> FailureReason | None:
    """Return why the job cannot run on its images: a spec that one cannot decode, or a mix of versions."""
    for termination in (
        pod.main_container.state.terminated for pod in state.pods if pod.role == "coordinator"
    ):
        if termination and (match := _SPEC_ERROR_PATTERN.search(termination.message)):
            setting = (
                f"{match['path']}.{match['field']}"
                if match["field"]
                else f"{match['path']}: {match['value']}"
            )
            return FailureReason(
                "Refused",
                f"The podfold in the image {_get_image(state, 'coordinator')} does not support "
                f"{setting}. Rebuild the image on a newer podfold, or remove that setting.",
            )
    if (pod := _find_incompatible_pod(state)) and not find_replacement_image(state):
        return FailureReason(
            "Refused",
            f"The images {_get_image(state, pod.role)} ({SPEC_FIELD_BY_ROLE[pod.role]}) and "
            f"{_get_image(state, 'coordinator')} (spec.coordinator) contain incompatible versions of "
            "podfold. Build all of a job's images on one version.",
        )
    return None


def find_replacement_image(state: ObservedState) -> str | None:
    """Return the image of a worker role that the default image is incompatible with.

    It becomes the job's default image, so that upgrading the operator does not break a job that pins the
    image of one role. The default is replaced at most once.
    """
    if not (pod := _find_incompatible_pod(state)):
        return None
    images = {role: _get_pinned_image(state, role) for role in ROLES}
    is_replaceable = (
        images["coordinator"] is None and state.job.status.controller_state.image not in images.values()
    )
    return images[pod.role] if is_replaceable else None


def _find_incompatible_pod(state: ObservedState) -> Pod | None:
    uids = state.report.incompatible_workers if state.report else ()
    return next((pod for pod in state.live_pods if pod.uid in uids), None)


def _get_pinned_image(state: ObservedState, role: Role) -> str | None:
    return get_main_container(build_user_template(state.job.spec, role)).get("image")


def _get_image(state: ObservedState, role: Role) -> str:
    return _get_pinned_image(state, role) or state.job.status.controller_state.image
