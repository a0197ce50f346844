# The single image for the operator and for every job's coordinator and workers.
ARG BASE_IMAGE=python:3.15-slim

# A separate stage, so that only a change to the dependency list invalidates the layer that installs them.
FROM ${BASE_IMAGE} AS requirements
COPY pyproject.toml /
RUN python -c 'import tomllib; \
project = tomllib.load(open("/pyproject.toml", "rb"))["project"]; \
print(*project["dependencies"], *project["optional-dependencies"]["operator"], sep="\n")' > /requirements.txt

FROM ${BASE_IMAGE} AS build
COPY constraints.txt /
RUN pip install --no-cache-dir --root-user-action ignore -c /constraints.txt hatchling
WORKDIR /source
COPY . .
RUN pip install --no-cache-dir --root-user-action ignore --no-warn-script-location \
    --no-deps --no-build-isolation --root /installed .

FROM ${BASE_IMAGE}
COPY --from=requirements /requirements.txt /usr/local/share/podfold/
COPY constraints.txt /usr/local/share/podfold/
# The base image ships the standard library without bytecode, which a read-only pod would compile at each start.
RUN pip install --no-cache-dir --root-user-action ignore \
    -c /usr/local/share/podfold/constraints.txt -r /usr/local/share/podfold/requirements.txt \
    && python -m compileall -q -j 0 -x '/(site-packages|test)/' "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
    && useradd --uid 10001 --user-group --home-dir /tmp --no-create-home podfold
# Numeric, so that the kubelet can verify runAsNonRoot.
USER 10001:10001
ENV PYTHONUNBUFFERED=1
CMD ["python", "-m", "podfold_operator"]
COPY --from=build /installed /
