# From the repository root: docker build --file docker/Dockerfile --tag prefrontal:0.1.0 .

# vLLM compiles kernels as it starts, so nvcc and the CUDA headers must be in the image that runs.
# The CUDA version is that of `cuda-toolkit` in requirements.lock.
FROM nvidia/cuda:13.0.3-devel-ubuntu24.04

# Triton needs a C compiler and Python's headers, DeepGEMM needs libdw, and NCCL needs ibverbs for RDMA.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        build-essential ca-certificates curl ibverbs-providers libdw-dev libibverbs-dev libnuma-dev \
        numactl python3-dev python3-venv tini \
    && rm -rf /var/lib/apt/lists/*

ENV VIRTUAL_ENV=/opt/prefrontal
ENV PATH=$VIRTUAL_ENV/bin:$PATH
RUN python3 -m venv "$VIRTUAL_ENV" && pip install --no-cache-dir uv==0.13.15

# As a constraint, the lock pins every version without bringing in the development tools that it lists.
WORKDIR /usr/src/prefrontal
COPY pyproject.toml requirements.lock ./
RUN --mount=type=cache,target=/root/.cache/uv \
    uv pip install --link-mode copy --compile-bytecode --requirement pyproject.toml --constraint requirements.lock

# Without its precompiled kernels, FlashInfer downloads and compiles them in each new container, for minutes.
# `vllm download-kernels` runs this same command, but itself fails on a machine with no GPU.
RUN PIP_NO_CACHE_DIR=1 python -m flashinfer download-kernels

# The GPUs to compile DeepEP for, such as "9.0a 10.0a". Empty leaves it out.
ARG DEEPEP_ARCHITECTURES=""
COPY docker/extras/install_deepep.sh docker/extras/
RUN if [ -n "$DEEPEP_ARCHITECTURES" ]; then \
        apt-get update \
        && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends git \
        && rm -rf /var/lib/apt/lists/* \
        && TORCH_CUDA_ARCH_LIST="$DEEPEP_ARCHITECTURES" bash docker/extras/install_deepep.sh; \
    fi

# Any of nixl, lmcache and mooncake, with commas or spaces between them, in the versions of vLLM's own image.
# LMCache needs older releases of three locked packages, so those may move. The other connectors leave them.
ARG KV_CONNECTORS=""
COPY docker/extras/*.txt docker/extras/
RUN --mount=type=cache,target=/root/.cache/uv \
    if [ -n "$KV_CONNECTORS" ]; then \
        grep --invert-match --extended-regexp '^(grpcio|numpy|protobuf)==' requirements.lock > kept.txt \
        && uv pip install --link-mode copy --compile-bytecode --requirement pyproject.toml \
            $(printf -- '--requirement docker/extras/%s.txt ' $(echo "$KV_CONNECTORS" | tr , ' ')) \
            --constraint kept.txt --override docker/extras/overrides.txt; \
    fi

COPY . .
RUN uv build --no-cache --wheel && uv pip install --no-cache --compile-bytecode --no-deps dist/*.whl

# Weights and compiled kernels all go under the home folder, so one volume keeps them.
# /store is for a volume with a SQLite store.
RUN useradd --uid 10001 --user-group --home-dir /cache --no-create-home prefrontal \
    && install --directory --owner 10001 --group 0 --mode 775 /cache /store
USER 10001:10001
WORKDIR /cache
# PyTorch asks for the user's name, and a cluster may choose an id that has none.
ENV HOME=/cache USER=prefrontal CUDA_HOME=/usr/local/cuda PYTHONUNBUFFERED=1
ENV PREFRONTAL_HOST=0.0.0.0 PREFRONTAL_DEVICE=cuda

EXPOSE 8000
HEALTHCHECK --start-period=60s CMD curl --fail --silent --noproxy '*' "http://127.0.0.1:${PREFRONTAL_PORT:-8000}/health" || exit 1

# tini hands SIGTERM to the server alone, and reaps the workers that a dead engine leaves behind.
ENTRYPOINT ["tini", "--", "prefrontal", "serve"]
