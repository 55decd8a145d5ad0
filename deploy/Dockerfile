# From the repository's root: docker build -f deploy/Dockerfile -t feedline:0.4.0 .
FROM python:3.14-slim

ARG EXTRAS=server,vision,audio,video,delta,hub,text
COPY pyproject.toml constraints.txt README.md /src/
COPY client /src/client
COPY server /src/server
# Not in a virtualenv: KubeRay starts Ray from a login shell, which resets PATH.
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[${EXTRAS}]" \
    && useradd --uid 65532 --user-group --no-create-home --home-dir /tmp feedline

# By default the server writes only under /tmp, so the root file system can be read-only.
ENV HOME=/tmp FEEDLINE_KERNEL_DIR=/opt/feedline/kernels PYTHONUNBUFFERED=1
# A server's first start compiles the kernels, so that no pod has to.
RUN python -c "import feedline_server; feedline_server.embedded().close()"
USER 65532:65532
WORKDIR /tmp
ENTRYPOINT ["feedline"]
CMD ["--help"]
