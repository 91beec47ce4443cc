# The defaults make the CPU image. scripts/image has the arguments for the CUDA and TPU images.
ARG BASE=docker.io/library/python:3.12-slim-bookworm

# Empty, unless `--build-context pip-settings=FOLDER` supplies a pip.conf and the files that it names.
FROM scratch AS pip-settings


FROM ${BASE} AS wheel
COPY . /source
RUN --mount=type=bind,from=pip-settings,target=/run/pip \
    PIP_CONFIG_FILE=/run/pip/pip.conf python -m pip wheel --no-deps --wheel-dir /wheel /source


FROM ${BASE}
# Ubuntu bases come with a user 1000.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini \
    && apt-get clean && rm -rf /var/lib/apt/lists/* \
    && (getent passwd 1000 || useradd --create-home --uid 1000 trainer) \
    && install --directory --owner 1000 --group 1000 /workspace

# The CUDA base keeps torch in the system's Python, which pip would refuse to add to.
ENV PIP_BREAK_SYSTEM_PACKAGES=1 PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore

ARG TORCH="torch==2.13.0"
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN --mount=type=bind,from=pip-settings,target=/run/pip \
    PIP_CONFIG_FILE=/run/pip/pip.conf python -m pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} "$TORCH"

# torch is named again so that no other package can replace it. Without NumPy, torch warns in every rank.
ARG PACKAGES=""
RUN --mount=type=bind,from=pip-settings,target=/run/pip --mount=type=bind,from=wheel,source=/wheel,target=/run/wheel \
    PIP_CONFIG_FILE=/run/pip/pip.conf python -m pip install /run/wheel/*.whl "$TORCH" numpy $PACKAGES
COPY examples/multinode.py /opt/spawnsafe/multinode.py

ENV SPAWNSAFE=1 PYTHONUNBUFFERED=1
ARG RUN_AS=1000:1000
USER ${RUN_AS}
WORKDIR /workspace
# As process 1, Python would ignore SIGTERM and reap no orphans. With -s, tini also reaps where it is not process 1.
ENTRYPOINT ["tini", "-s", "--"]
CMD ["spawnsafe", "doctor"]
