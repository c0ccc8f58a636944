# In the root of a clone:
#   docker build -f deploy/k8s/Dockerfile --target cpu -t pdserve:cpu .
#   docker build -f deploy/k8s/Dockerfile --target cuda -t pdserve:cuda .

FROM python:3.11-slim-bookworm AS build-cpu
RUN apt-get update && apt-get install -y --no-install-recommends g++
COPY . /source
# Give it PyTorch's index of CPU builds, or torch brings several GB of CUDA with it.
ARG PIP_EXTRA_INDEX_URL
WORKDIR /source
RUN sh deploy/k8s/install.sh /opt/pdserve k8s,otel

FROM python:3.11-slim-bookworm AS cpu
COPY --from=build-cpu /opt/pdserve /opt/pdserve
# This base has no bytecode for the standard library, and our user cannot write it. Every start would compile it again.
RUN python -m compileall -q -x 'site-packages|/tests?/' /usr/local/lib/python3.11
RUN useradd --uid 10001 --create-home pdserve
ENV PATH=/opt/pdserve/bin:$PATH
USER 10001
ENTRYPOINT ["pdserve"]

# The compilers stay, since Triton and FlashInfer build kernels when a worker starts.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS cuda
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-venv python3-dev ibverbs-providers libnuma1 libcurl4t64 \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=target=/source,rw cd /source && sh deploy/k8s/install.sh /opt/pdserve k8s,otel,cuda,mooncake-cuda,nixl
RUN useradd --uid 10001 --create-home pdserve
ENV PATH=/opt/pdserve/bin:$PATH
USER 10001
ENTRYPOINT ["pdserve"]
