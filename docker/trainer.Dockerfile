# Training and serving, without Ray, PyAV, h5py or zarr. From the repository's root:
#   docker build -f docker/trainer.Dockerfile -t evoscene-trainer .
#   docker run --gpus all --ipc=host -v evoscene-cache:/home/evoscene/.cache -v /data:/data evoscene-trainer \
#       torchrun --nproc-per-node 8 -m evoscene_trainer /data/store --out /data/run
FROM python:3.14-slim-trixie

# PyTorch's wheel brings CUDA. torch.compile needs a C++ compiler at run time.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/evoscene
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt uv \
    && python -m uv pip install --no-cache --constraint constraints.txt --group trainer \
    && python -m uv pip install --no-cache --no-deps .

RUN useradd --create-home --uid 1000 evoscene
USER evoscene
WORKDIR /home/evoscene
# Mount a volume on .cache, and compiled kernels and downloaded weights outlast the container.
RUN mkdir .cache
ENV TORCHINDUCTOR_CACHE_DIR=/home/evoscene/.cache/inductor TRITON_CACHE_DIR=/home/evoscene/.cache/triton
CMD ["evoscene-train", "--help"]
