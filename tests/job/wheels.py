import zipfile


def write_wheel(directory, name, version="1.0", requires=()):
    """Write a wheel with the single module `name`, whose VERSION is `version`. Return its path."""
    path = directory / f"{name}-{version}-py3-none-any.whl"
    dist_info_directory = f"{name}-{version}.dist-info"
    requirement_headers = "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", f"VERSION = {version!r}\n")
        wheel.writestr(
            f"{dist_info_directory}/METADATA",
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requirement_headers}",
        )
        wheel.writestr(
            f"{dist_info_directory}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(f"{dist_info_directory}/RECORD", "")
    return path
