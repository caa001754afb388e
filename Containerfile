# kvbaton's images. scripts/images.sh builds them, and holds each kind's default base. See docs/images.md.
#
#   --target control  --build-arg BASE=<any image with Python 3.11 or newer, and pip>
#   --target worker   --build-arg BASE=<a vLLM image>  --build-arg KIND=cpu|cuda|ascend-a2|ascend-a3
#
# Third-party packages go in before the source does, so a change to the source rebuilds in seconds.
ARG BASE=docker.io/library/python:3.11-slim

# `--build-context wheels=FOLDER` replaces this. With OFFLINE set, packages come from there alone.
FROM scratch AS wheels
COPY LICENSE /

FROM ${BASE} AS installer
USER 0
COPY scripts/image/*.py requirements.txt /opt/kvbaton/

# The dependencies alone, so that no other change to pyproject.toml installs them again.
FROM installer AS declared
COPY pyproject.toml /src/
RUN python3 /opt/kvbaton/install.py declare /src/pyproject.toml

FROM installer AS base
COPY --from=declared /opt/kvbaton/declared.json /opt/kvbaton/

FROM base AS tools
ARG OFFLINE=
RUN --mount=type=bind,from=wheels,target=/run/wheels --mount=type=secret,id=pip --mount=type=secret,id=ca \
    python3 /opt/kvbaton/install.py tools

FROM tools AS wheel
COPY pyproject.toml README.md LICENSE /src/
COPY kvbaton /src/kvbaton
RUN cd /src && PYTHONPATH=/opt/kvbaton/tools python3 -m hatchling build --target wheel

FROM base AS packages
ARG KIND=control
ARG OFFLINE=
RUN --mount=type=bind,from=wheels,target=/run/wheels --mount=type=secret,id=pip --mount=type=secret,id=ca \
    python3 /opt/kvbaton/install.py packages "$KIND"

# `--target saved-wheels --output FOLDER` writes what an offline build on the same base needs.
FROM packages AS downloads
RUN --mount=type=secret,id=pip --mount=type=secret,id=ca python3 /opt/kvbaton/install.py download

FROM scratch AS saved-wheels
COPY --from=downloads /opt/kvbaton/saved/ /

FROM packages AS control
COPY --from=wheel /src/dist/ /opt/kvbaton/dist/
RUN python3 /opt/kvbaton/install.py kvbaton control
# Python asks USER for a name before it asks /etc/passwd, which has none for this id.
ENV USER=kvbaton HOME=/tmp PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["kvbaton"]
CMD ["--help"]

# Root, as the bases are: their drivers and caches expect it.
FROM packages AS worker
ARG KIND
ENV NUMBA_CACHE_DIR=/var/cache/kvbaton PYTHONUNBUFFERED=1
COPY scripts/image/entrypoint.sh /opt/kvbaton/
COPY kvbaton/kernels /opt/kvbaton/kernels
RUN python3 /opt/kvbaton/install.py prepare "$KIND"
COPY --from=wheel /src/dist/ /opt/kvbaton/dist/
RUN python3 /opt/kvbaton/install.py kvbaton "$KIND"
ENTRYPOINT ["/opt/kvbaton/entrypoint.sh"]
CMD ["--help"]
