# Training and serving, without Ray, PyAV, h5py or zarr. From the repository's root:
#   docker build -f docker/trainer.Dockerfile -t evoscene-trainer .
FROM python:3.11-slim-bookworm

# PyTorch's wheel brings CUDA. torch.compile needs a C++ compiler at run time.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/evoscene
COPY . .
RUN pip install --no-cache-dir pip==26.3.1 \
    && pip install --no-cache-dir --constraint constraints.txt --group trainer \
    && pip install --no-cache-dir --no-deps .

RUN useradd --create-home --uid 1000 evoscene
USER evoscene
WORKDIR /home/evoscene
CMD ["evoscene-train", "--help"]
