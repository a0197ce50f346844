"""The workspace: the directory in which a job's code runs, with its files and its required packages."""

import errno
import fcntl
import io
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import zipfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import msgspec
import xxhash

from podfold.common.errors import JobError, RefusedError
from podfold.common.redaction import register_secrets
from podfold.job.bundle import ENTRY_DIRECTORY, is_bundled_wheel, is_executable
from podfold.job.context import task
from podfold.job.importer import JobImporter
from podfold.schema.spec import DEFAULT_ENTRY, JobSpec

_FILES_DIRECTORY = "files"
_PACKAGES_DIRECTORY = "packages"
_SPEC_FILE = "spec.json"

_SCRIPT_METADATA = re.compile(r"(?m)^# /// script$\s(?P<content>(^#(| .*)$\s)+?)^# ///$")

# These are imported before the job's code, and a process cannot import two versions of one package.
_PINNED_PACKAGES = ("cloudpickle", "msgspec", "numpy", "pyarrow")

# The last lines of pip's output contain the cause of a failure.
_PIP_ERROR_LINE_COUNT = 12


def get_workspace_directory(root: str, bundle: bytes) -> Path:
    """Return the workspace for `bundle` below `root`. A restarted local coordinator may find other code."""
    return Path(root, xxhash.xxh3_64_hexdigest(bundle))


def prepare_workspace(bundle: bytes, spec: JobSpec, directory: Path) -> None:
    """Extract `bundle` into `directory` and install the requirements of `spec`, unless already done.

    A file lock serializes concurrent callers. A preparation that a crash interrupted starts again.
    """
    directory = directory.absolute()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if (directory / "ready").exists():
                return
            for subdirectory_name in (_FILES_DIRECTORY, _PACKAGES_DIRECTORY):
                shutil.rmtree(directory / subdirectory_name, ignore_errors=True)
            _extract_bundle(bundle, directory / _FILES_DIRECTORY)
            entry_path = _find_entry_file(directory / _FILES_DIRECTORY)
            requirements = [
                *spec.requirements,
                *(_read_script_requirements(entry_path) if entry_path.exists() else ()),
            ]
            _install_requirements(requirements, directory / _FILES_DIRECTORY, directory / _PACKAGES_DIRECTORY)
            (directory / _SPEC_FILE).write_bytes(msgspec.json.encode(spec))
            (directory / "ready").touch()
    except OSError as error:
        shutil.rmtree(directory / _FILES_DIRECTORY, ignore_errors=True)
        message = f"Cannot unpack the job's code and side files into {directory}: {error}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message += (
                " The scratch space is too small. Set TMPDIR to a directory on a larger disk, "
                "or on a cluster raise spec.mappers.scratch and spec.reducers.scratch."
            )
        raise JobError(message) from None


def read_workspace_spec(directory: Path) -> JobSpec:
    """Return the spec for which `directory` was prepared."""
    return msgspec.json.decode((directory / _SPEC_FILE).read_bytes(), type=JobSpec)


def enter_workspace(spec: JobSpec, directory: Path) -> None:
    """Set this process's working directory, import path and `task.params` to run the job in `directory`."""
    directory = directory.absolute()
    os.chdir(directory / _FILES_DIRECTORY)
    _activate_environment(directory / _PACKAGES_DIRECTORY)
    sys.path.insert(0, str(directory / _FILES_DIRECTORY))
    importer = JobImporter(_find_entry_file(directory / _FILES_DIRECTORY), directory / _FILES_DIRECTORY)
    importer.populate_line_cache()
    sys.meta_path.insert(0, importer)
    task.params = dict(spec.params)
    register_secrets(spec.get_parameters())


def _extract_bundle(bundle: bytes, directory: Path) -> None:
    directory.mkdir()
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        for member in archive.infolist():
            path = Path(archive.extract(member, directory))
            if is_executable(member):
                path.chmod(0o755)


def _find_entry_file(files_directory: Path) -> Path:
    return next((files_directory / ENTRY_DIRECTORY).glob("*"), files_directory / DEFAULT_ENTRY)


def _read_script_requirements(script: Path) -> list[str]:
    """Return the `dependencies` in the PEP 723 header of `script`."""
    header = _SCRIPT_METADATA.search(script.read_text("utf-8-sig", errors="replace"))
    if not header:
        return []
    import tomllib

    try:
        requirements = tomllib.loads(re.sub(r"(?m)^# ?", "", header["content"])).get("dependencies", [])
    except tomllib.TOMLDecodeError as error:
        raise RefusedError(f"{script.name}: the `# /// script` header is not valid TOML: {error}.") from None
    if not isinstance(requirements, list) or not all(isinstance(value, str) for value in requirements):
        raise RefusedError(f"{script.name}: `dependencies` in the header must be a list of strings.")
    return requirements


def _install_requirements(requirements: Sequence[str], files_directory: Path, environment: Path) -> None:
    """Install the unsatisfied `requirements` into a new virtual environment at `environment`.

    That environment includes `sys.path`, so pip finds the installed packages and modifies none of them.
    Wheels in `files_directory` serve as a package index.
    """
    missing_requirements = [
        f"./{PurePosixPath(requirement).name}" if is_bundled_wheel(requirement) else requirement
        for requirement in requirements
        if not _is_satisfied(requirement)
    ]
    if not missing_requirements:
        return
    import venv
    from importlib.metadata import version

    venv.create(environment, symlinks=True)
    (_get_site_packages(environment) / "podfold.pth").write_text("".join(f"{path}\n" for path in sys.path))
    constraints = environment / "constraints.txt"
    constraints.write_text("".join(f"{name}=={version(name)}\n" for name in _PINNED_PACKAGES))
    command = [str(environment / "bin/python"), "-P", "-m", "pip", "install", "--quiet", "--no-input"]
    command += ["--disable-pip-version-check", "--retries=2", "--find-links=.", f"--constraint={constraints}"]
    result = subprocess.run(
        [*command, "--", *missing_requirements],
        cwd=files_directory,
        env=os.environ | {"TMPDIR": str(environment)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if result.returncode:
        reason = "\n".join(result.stderr.splitlines()[-_PIP_ERROR_LINE_COUNT:])
        raise RefusedError(
            f"pip could not install the job's requirements:\n{reason}\n"
            "Without a package index, add wheels with --file (spec.files), or build the packages into the "
            f"image. The versions of {', '.join(_PINNED_PACKAGES)} are pinned to podfold's; "
            "changing them requires another image."
        )


def _activate_environment(environment: Path) -> None:
    """Give the packages and scripts in `environment`, if it exists, precedence over the installed ones."""
    if environment.exists():
        sys.path.insert(0, str(_get_site_packages(environment)))
        site.addsitedir(sys.path[0])
        os.environ["PATH"] = os.pathsep.join([str(environment / "bin"), *os.get_exec_path()])


def _get_site_packages(environment: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))


def _is_satisfied(requirement_text: str) -> bool:
    """Return whether a requirement is installed, without starting pip, which is slower than a small job."""
    from importlib.metadata import PackageNotFoundError, version

    from packaging.requirements import InvalidRequirement, Requirement

    try:
        requirement = Requirement(requirement_text)
        marker = requirement.marker
        if requirement.name.lower() == "podfold" or (marker and not marker.evaluate()):
            return True
        if requirement.url or requirement.extras:
            return False
        return requirement.specifier.contains(version(requirement.name), prereleases=True)
    except InvalidRequirement, PackageNotFoundError:
        return False
