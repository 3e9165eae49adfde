# One image for every part, because Dask needs the same versions on both ends. From the repository's root:
#   docker build -f infra/Dockerfile -t metarank .
FROM python:3.14-slim

# tini reaps the processes that a killed fine-tuning leaves. Triton, which some of torch's kernels use, compiles C.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev tini \
    && rm -rf /var/lib/apt/lists/*

# PyTorch's wheels bring CUDA with them; the host supplies only the driver.
RUN --mount=type=bind,target=/source --mount=type=cache,target=/root/.cache/pip pip install /source

RUN useradd --create-home --uid 1000 metarank
USER 1000
WORKDIR /home/metarank
# A volume takes its owner from the folder that it is mounted on.
RUN mkdir .cache .prefect

# GKE mounts the driver under /usr/local/nvidia, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin

ENV DO_NOT_TRACK=1 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    PREFECT_UI_STATIC_DIRECTORY=/tmp/prefect-ui \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    DASK_DISTRIBUTED__WORKER__DAEMON=False

ENTRYPOINT ["tini", "--"]
CMD ["metarank", "--help"]
