ARG BASE=docker.io/library/python:3.14.8-slim-trixie

FROM ${BASE} AS build
WORKDIR /src
COPY constraints.txt pyproject.toml README.md ./
RUN python -m pip install --quiet --constraint constraints.txt --target /opt/uv uv \
    && python -m venv /opt/epp
COPY epp epp
RUN /opt/uv/bin/uv pip install --python /opt/epp/bin/python --link-mode copy --compile-bytecode \
    --constraints constraints.txt --build-constraints constraints.txt ".[cel,tracing,valkey]"

FROM ${BASE}
# The base image has no bytecode for the standard library, and a read-only container would compile it at every start.
RUN python -m compileall -q -x "/(test|tests|site-packages)/" "$(python -c 'import os; print(os.path.dirname(os.__file__))')" \
    && useradd --uid 65532 --no-create-home --shell /usr/sbin/nologin epp
# KServe starts the Go picker by this path.
RUN mkdir /app && ln -s /opt/epp/bin/epp /app/epp
# Owned by the user, so that a derived image can run `pip install` with no change of user.
COPY --from=build --chown=65532:65532 /opt/epp /opt/epp
ENV PATH=/opt/epp/bin:$PATH PYTHONPATH=/plugins
USER 65532:65532
EXPOSE 9002 9003 9090
ENTRYPOINT ["epp"]
