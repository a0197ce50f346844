"""The spec of a job: the single source of the CRD schema, the validation and the reference manual."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, dataclass_transform

import msgspec
from msgspec import Meta, field

from podfold.common.limits import MAX_PARTITIONS
from podfold.schema.formats import INPUT_FORMATS, OUTPUT_FORMATS, list_public_names

GROUP = "podfold.dev"
VERSION = "v1"
API_VERSION = f"{GROUP}/{VERSION}"
JOB_KIND = "MapReduceJob"
JOB_PLURAL = "mapreducejobs"
CRON_JOB_KIND = "CronMapReduceJob"
CRON_JOB_PLURAL = "cronmapreducejobs"

# Kubernetes' limit for an object's name.
MAX_NAME_CHARS = 253

DEFAULT_ENTRY = "job.py"
FILE_NAME_PATTERN = r"^[A-Za-z0-9_][-A-Za-z0-9_.]{0,200}\.py$"

# The format enums are computed from the registry, which a static type checker cannot evaluate.
if TYPE_CHECKING:
    type InputFormatName = str
    type OutputFormatName = str
else:
    type InputFormatName = Literal[*list_public_names(INPUT_FORMATS)]
    type OutputFormatName = Literal[*list_public_names(OUTPUT_FORMATS)]

type CsvQuoting = Literal["rfc4180", "backslash", "none"]
type Compression = Literal["gzip", "zstd"]

# A number of bytes, or a Kubernetes quantity such as 64Mi or 2G.
type Quantity = int | str

# A fragment of a Pod manifest, which the API server validates when the pod is created.
type PodFragment = dict[str, Any]

PathString = Annotated[str, Meta(min_length=1, max_length=4096)]
Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_CHARS)]
PositiveInt = Annotated[int, Meta(ge=1)]
NonNegativeInt = Annotated[int, Meta(ge=0)]


def describe_field(description: str) -> Meta:
    return Meta(description=description)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class SpecStruct(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """An object in a manifest, with camelCase field names. Unknown fields are rejected."""


class SecretRef(SpecStruct):
    name: Annotated[Name, describe_field("The Secret's name, in the job's namespace.")]


class ConfigMapCode(SpecStruct):
    name: Annotated[
        Name, describe_field("The ConfigMap's name. Each of its keys is a file in the working directory.")
    ]
    key: Annotated[
        Name | None, describe_field("The job's .py or .zip file. Default: job.py, or the only key.")
    ] = None


class StreamingCode(SpecStruct):
    mapper: Annotated[str, describe_field("The shell command that maps input lines.")]
    combiner: Annotated[
        str | None, describe_field("The shell command that combines a map task's sorted lines.")
    ] = None
    reducer: Annotated[
        str | None, describe_field("The shell command that reduces sorted lines. Default: identity.")
    ] = None
    options: Annotated[dict[str, str], describe_field("Hadoop Streaming's -D settings.")] = {}


class Code(SpecStruct):
    inline: Annotated[str | None, describe_field("The source code of the job file.")] = None
    config_map: Annotated[
        ConfigMapCode | None, describe_field("A ConfigMap that contains the job's files.")
    ] = None
    url: Annotated[PathString | None, describe_field("The URL of a .py or .zip file.")] = None
    module: Annotated[Name | None, describe_field("A module that the image can import.")] = None
    streaming: Annotated[
        StreamingCode | None, describe_field("Commands in any language, as in Hadoop Streaming.")
    ] = None


class Storage(SpecStruct):
    endpoint: Annotated[
        PathString | None, describe_field("The S3 server's URL. Default: AWS_ENDPOINT_URL, else AWS.")
    ] = None
    secret_ref: Annotated[SecretRef | None, describe_field("A Secret with this store's AWS_* variables.")] = (
        None
    )
    ca_bundle: Annotated[str | None, describe_field("PEM certificates to trust for this store.")] = None


class InputSpec(SpecStruct):
    paths: Annotated[
        list[PathString],
        Meta(min_length=1, max_length=10_000),
        describe_field("Input files, directories or glob patterns."),
    ]
    format: Annotated[
        InputFormatName | None,
        describe_field("The input format. Default: inferred from each file's extension, else text."),
    ] = None
    encoding: Annotated[
        Name | None, describe_field("The encoding of text, JSON Lines and CSV. Default: UTF-8.")
    ] = None
    delimiter: Annotated[
        Name | None, describe_field("The CSV delimiter. Default: a comma, or a tab in .tsv files.")
    ] = None
    split_size: Annotated[
        Quantity | None,
        describe_field("The input size per map task, such as 64Mi. Default: derived from the total size."),
    ] = None
    max_bad_records: Annotated[
        NonNegativeInt, describe_field("The maximum number of bad records that the job may skip in total.")
    ] = 0
    storage: Annotated[Storage | None, describe_field("The store of the input. Default: spec.storage.")] = (
        None
    )
    quoting: Annotated[CsvQuoting | None, describe_field("How CSV escapes a quote. Default: rfc4180.")] = None
    columns: Annotated[
        Annotated[list[str], Meta(min_length=1)] | None,
        describe_field("The column names of CSV files without a header."),
    ] = None
    skip_rows: Annotated[
        NonNegativeInt, describe_field("The number of rows above the header of each CSV file.")
    ] = 0


class OutputSpec(SpecStruct):
    path: Annotated[PathString, describe_field("The output directory for the part files.")]
    format: Annotated[OutputFormatName, describe_field("The format of the part files.")] = "text"
    compression: Annotated[Compression | None, describe_field("The compression codec of the part files.")] = (
        None
    )
    overwrite: Annotated[
        bool, describe_field("Replace an existing result when the new one is committed.")
    ] = False
    storage: Annotated[Storage | None, describe_field("The store of the output. Default: spec.storage.")] = (
        None
    )


class CoordinatorPod(SpecStruct):
    resources: Annotated[
        PodFragment | None, describe_field("The container's resource requests and limits.")
    ] = None
    template: Annotated[PodFragment | None, describe_field("A pod template, merged over spec.template.")] = (
        None
    )


class WorkerPods(CoordinatorPod):
    replicas: Annotated[
        NonNegativeInt | None,
        describe_field("The maximum number of concurrent pods. Can be changed while the job runs."),
    ] = None
    scratch: Annotated[Quantity | None, describe_field("The size limit of each pod's emptyDir.")] = None


class JobSpec(SpecStruct):
    code: Annotated[Code, describe_field("The job's code. Set exactly one source.")]
    input: Annotated[InputSpec, describe_field("The job's input.")]
    output: Annotated[OutputSpec, describe_field("The job's output.")]
    partitions: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_PARTITIONS)] | None,
        describe_field(
            "The number of reduce tasks and part files. Default: derived from the input size. "
            "0 makes a Streaming job map-only."
        ),
    ] = None

    file_name: Annotated[
        str, Meta(pattern=FILE_NAME_PATTERN), describe_field("The file name of code.inline in tracebacks.")
    ] = DEFAULT_ENTRY
    params: Annotated[dict[str, str], describe_field("Parameters that the code reads from task.params.")] = {}
    files: Annotated[
        list[PathString], describe_field("URLs of side files for the working directory; URL#NAME renames.")
    ] = []
    requirements: Annotated[
        list[PathString], describe_field("Python packages to install, once per pod.")
    ] = []
    env: Annotated[list[PodFragment], describe_field("Environment variables, as in a container.")] = []
    env_from: Annotated[
        list[PodFragment],
        describe_field("Secrets and ConfigMaps with environment variables, as in a container."),
    ] = []
    storage: Annotated[
        Storage | None,
        describe_field("The S3 store. Default: configured by the AWS_* environment variables."),
    ] = None
    profile: Annotated[bool, describe_field("Profile the user code, for the report.")] = False

    image: Annotated[
        PathString | None,
        describe_field("The image of the job's pods. Default: the image configured in the operator."),
    ] = None
    service_account_name: Annotated[Name | None, describe_field("The pods' service account.")] = None
    template: Annotated[
        PodFragment | None, describe_field("A pod template for every role. The container's name is podfold.")
    ] = None
    coordinator: Annotated[CoordinatorPod, describe_field("The coordinator's pod.")] = field(
        default_factory=CoordinatorPod
    )
    mappers: Annotated[WorkerPods, describe_field("The mapper pods.")] = field(default_factory=WorkerPods)
    reducers: Annotated[WorkerPods, describe_field("The reducer pods.")] = field(default_factory=WorkerPods)

    max_attempts: Annotated[
        PositiveInt, describe_field("The number of failed attempts of one task that fails the job.")
    ] = 4
    task_timeout_seconds: Annotated[
        PositiveInt, describe_field("The timeout for a task attempt that reports no progress.")
    ] = 600
    speculation: Annotated[bool, describe_field("Enable speculative execution of slow tasks.")] = True
    pending_timeout_seconds: Annotated[
        PositiveInt,
        describe_field("The timeout for a pod that cannot start. Waiting for capacity does not count."),
    ] = 300

    suspend: Annotated[
        bool, describe_field("Delete all pods, and retain the completed steps and reduce tasks.")
    ] = False
    backoff_limit: Annotated[
        NonNegativeInt, describe_field("The maximum number of pod failures, not counting disruptions.")
    ] = 6
    active_deadline_seconds: Annotated[
        PositiveInt | None, describe_field("The maximum duration of the job.")
    ] = None
    ttl_seconds_after_finished: Annotated[
        NonNegativeInt | None, describe_field("The delay after which a finished job is deleted.")
    ] = None

    def get_parameters(self) -> dict[str, str]:
        """Return `params` together with the options of a Streaming job."""
        return self.params | (self.code.streaming.options if self.code.streaming else {})
