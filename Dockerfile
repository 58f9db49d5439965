# GPU training. torch's Linux wheel brings its own CUDA libraries; the host needs only the NVIDIA driver and container toolkit.
FROM python:3.11-slim-bookworm

# Triton and DeepSpeed compile small helpers at run time.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

COPY constraints.txt /src/
RUN pip install --no-cache-dir "$(grep '^torch==' /src/constraints.txt)"
COPY pyproject.toml README.md /src/
COPY ftcli /src/ftcli
COPY recipes /src/recipes
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[benchmarks,bitsandbytes,compressed-tensors,deepspeed,gguf,math,sweep,vision]'

# Everything written goes under /workspace, so the image also runs with --user set to the folder's owner.
RUN useradd --create-home --uid 1000 trainer && install --directory --owner trainer /workspace
USER trainer
WORKDIR /workspace
ENV HOME=/workspace USER=trainer NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENTRYPOINT ["ftcli"]
CMD ["--help"]
