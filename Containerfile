# Requires Python 3.15 or later, venv and CA certificates. Pin it by digest for a reproducible build.
ARG BASE_IMAGE=python:3.15-slim

FROM ${BASE_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
# pip has a separate venv, so that the image's venv contains only mkgc and its dependencies.
RUN python3 -m venv /opt/pip && python3 -m venv --without-pip /opt/mkgc
COPY requirements.txt ./
RUN /opt/pip/bin/pip --python /opt/mkgc/bin/python install --no-compile --require-hashes --only-binary :all: \
    -r requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY mkgc mkgc
RUN /opt/pip/bin/pip --python /opt/mkgc/bin/python install --no-compile --no-deps . \
 && python3 -m compileall -q -j 0 --invalidation-mode unchecked-hash /opt/mkgc/lib \
 && chmod -R a+rX /opt/mkgc

FROM ${BASE_IMAGE}
ARG BASE_IMAGE
ARG VERSION=0.2.0
ARG REVISION=""
ARG SOURCE=""
LABEL org.opencontainers.image.title="mkgc" \
      org.opencontainers.image.description="A garbage collector for Kueue's MultiKueue" \
      org.opencontainers.image.licenses="Apache-2.0" \
      org.opencontainers.image.version="${VERSION}" \
      org.opencontainers.image.revision="${REVISION}" \
      org.opencontainers.image.source="${SOURCE}" \
      org.opencontainers.image.base.name="${BASE_IMAGE}"
# python:slim ships no bytecode, and a read-only root cannot cache it: every start would compile the standard library.
RUN python3 -m compileall -q -j 0 --invalidation-mode unchecked-hash -x '/(test|idlelib|site-packages)/' \
    "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
COPY --from=build /opt/mkgc /opt/mkgc
# An arbitrary UID has no home directory, and exec plugins need one.
ENV PATH="/opt/mkgc/bin:${PATH}" HOME=/tmp
# Numeric, so that the kubelet can check runAsNonRoot. It owns no file in the image.
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["mkgc"]
CMD ["run"]
