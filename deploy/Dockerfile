# The image of every worker, of the dashboard, and of the commands that submit runs. Build it in the repository's root:
#   docker build --file deploy/Dockerfile --tag rollstream .

# Any image with Python 3.11 or later, pip and glibc 2.33 or later.
ARG PYTHON_IMAGE=python:3.12-slim
# Any image with Node.js and npm in /usr/local. Most presets need them.
ARG NODE_IMAGE=node:24-slim

FROM ${NODE_IMAGE} AS node

FROM ${PYTHON_IMAGE}
COPY --from=node /usr/local /usr/local

ARG EXTRAS=prime,modal,kubernetes,s3
COPY . /usr/src/rollstream
RUN cd /usr/src/rollstream \
    && python3 -m pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}" \
    && rm -rf build ./*.egg-info

ENV ROLLSTREAM_CACHE=/var/cache/rollstream HOME=/tmp
RUN echo 'rollstream:x:10001:10001::/tmp:/bin/sh' >> /etc/passwd \
    && mkdir -p /data/runs "$ROLLSTREAM_CACHE" && chown -R 10001:10001 /data "$ROLLSTREAM_CACHE"
USER 10001:10001

# The presets to install, as in "pi codex".
ARG PRESETS=
RUN [ -z "$PRESETS" ] || rollstream harness install $PRESETS

WORKDIR /data
ENTRYPOINT ["rollstream"]
