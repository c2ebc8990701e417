# Every command, and a Ray node. From the repository's root:
#   docker build -f docker/pipeline.Dockerfile -t evoscene-pipeline .
FROM python:3.11-slim-bookworm

# PyTorch's wheel brings CUDA. torch.compile needs a C++ compiler at run time.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/evoscene
COPY . .
RUN pip install --no-cache-dir --constraint constraints.txt .

RUN useradd --create-home --uid 1000 evoscene
USER evoscene
WORKDIR /home/evoscene
ENV RAY_USAGE_STATS_ENABLED=0
CMD ["evoscene-pipeline", "--help"]
