# vLLM's image with Weft added. From the project's root: docker build --file deploy/Dockerfile --tag weft-vllm:0.1.0 .
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0
FROM ${VLLM_IMAGE}

# vLLM brings all that Weft needs. Without --no-deps, a resolver could replace the image's own builds of those.
RUN --mount=type=bind,target=/tmp/weft,rw uv pip install --system --no-cache --no-deps /tmp/weft

# One volume at /cache keeps all that a restart would otherwise compile or download again.
ENV HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    VLLM_CACHE_ROOT=/cache/vllm

ENTRYPOINT ["vllm", "serve"]
