# Every command, and a Ray node. From the repository's root:
#   docker build -f docker/pipeline.Dockerfile -t evoscene-pipeline .
#   docker run --gpus all --shm-size 2g -v evoscene-cache:/home/evoscene/.cache -v /data:/data evoscene-pipeline \
#       evoscene-pipeline build-teachers /data/episodes --out /data/store
FROM python:3.14-slim-trixie

# PyTorch's wheel brings CUDA. torch.compile needs a C++ compiler at run time.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/evoscene
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt uv \
    && python -m uv pip install --no-cache --constraint constraints.txt .

RUN useradd --create-home --uid 1000 evoscene
USER evoscene
WORKDIR /home/evoscene
# Mount a volume on .cache, and compiled kernels and downloaded weights outlast the container.
RUN mkdir .cache
ENV TORCHINDUCTOR_CACHE_DIR=/home/evoscene/.cache/inductor TRITON_CACHE_DIR=/home/evoscene/.cache/triton
ENV RAY_USAGE_STATS_ENABLED=0
CMD ["evoscene-pipeline", "--help"]
