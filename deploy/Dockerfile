# From the repository's root:
#   docker build -f deploy/Dockerfile --target server -t gradkv-server:0.1.0 .
#   docker build -f deploy/Dockerfile --target worker -t gradkv-worker:0.1.0 .
#
# Debian's release fixes the packages' versions, and a pin would only keep security updates out.
# hadolint global ignore=DL3008

FROM debian:12-slim AS build
COPY deploy/install-deps.sh /tmp/
RUN /tmp/install-deps.sh --build
COPY . /src
RUN python3 -m venv /opt/gradkv \
 && /opt/gradkv/bin/pip install --no-cache-dir --config-settings=cmake.define.GRADKV_WITH_CUDA=OFF /src

FROM debian:12-slim AS runtime
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
      libgrpc++1.51 libhwy1 libprometheus-cpp-core1.0 libprometheus-cpp-pull1.0 libprotobuf32 \
      libpugixml1v5 libspdlog1.10 libssl3 libxxhash0 \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --user-group gradkv

# PyTorch for the CPU, and the digits demo. Start from this image to add your own program.
FROM runtime AS worker
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates python3 \
 && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/gradkv /opt/gradkv
ENV PATH=/opt/gradkv/bin:$PATH
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu 'torch>=2.8' \
 && pip install --no-cache-dir scikit-learn tqdm
WORKDIR /app
COPY client/examples/digits.py client/examples/elastic.py ./
USER 10001:10001
CMD ["python", "digits.py", "--store", "distributed"]

# It refuses to start without GRADKV_TOKEN or GRADKV_TOKEN_FILE, as it listens beyond loopback.
FROM runtime AS server
COPY --from=build /opt/gradkv/bin/gradkv-server /opt/gradkv/bin/gradkv /usr/local/bin/
USER 10001:10001
EXPOSE 29600
HEALTHCHECK --interval=5s --timeout=5s CMD ["gradkv", "status", "127.0.0.1:29600"]
ENTRYPOINT ["gradkv-server"]
CMD ["--listen", "0.0.0.0:29600"]
