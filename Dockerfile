# This image has not been built. CI checks that both installs resolve.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv python3-dev && rm -rf /var/lib/apt/lists/*

# vLLM pins other releases of torch and transformers, so it has an environment of its own.
RUN python3 -m venv /opt/vllm && /opt/vllm/bin/pip install --no-cache-dir vllm==0.33.0

COPY . /src
RUN python3 -m venv /opt/tapetum && /opt/tapetum/bin/pip install --no-cache-dir -c /src/constraints.txt '/src[ray,megatron]'
ENV PATH=/opt/tapetum/bin:$PATH:/opt/vllm/bin VLLM_NO_USAGE_STATS=1 RAY_USAGE_STATS_ENABLED=0
CMD ["tapetum", "--help"]
