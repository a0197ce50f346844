import msgspec

from podfold.schema.spec import JobSpec


def build_spec(code, **fields):
    """Return a JobSpec with `code`, default input and output paths, and the manifest `fields`."""
    defaults = {"code": code, "input": {"paths": ["/in"]}, "output": {"path": "/out"}}
    return msgspec.convert(defaults | fields, JobSpec)
