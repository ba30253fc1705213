# Two workers train the digits demo through two servers:
#   export GRADKV_TOKEN=$(openssl rand -hex 32)
#   docker compose -f deploy/compose.yaml up --build
# No port is published, so only these containers and the Docker host can reach the servers.
name: gradkv

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-token: &token
  GRADKV_TOKEN: ${GRADKV_TOKEN:?set it to a secret, such as the output of openssl rand -hex 32}

x-server: &server
  <<: *confined
  build: {context: .., dockerfile: deploy/Dockerfile, target: server}
  environment: *token
  mem_limit: 2g  # The server allows its jobs 80% of this.
  stop_grace_period: 15s

x-worker: &worker
  <<: *confined
  build: {context: .., dockerfile: deploy/Dockerfile, target: worker}
  tmpfs: [/tmp]
  depends_on:
    server-0: {condition: service_healthy}
    server-1: {condition: service_healthy}

x-worker-environment: &worker-environment
  <<: *token
  GRADKV_SERVERS: server-0:29600,server-1:29600
  GRADKV_JOB: digits
  WORLD_SIZE: "2"
  OMP_NUM_THREADS: "1"
  # Only for the demo's twin under DistributedDataParallel.
  MASTER_ADDR: worker-0
  MASTER_PORT: "29500"

services:
  server-0: *server
  server-1: *server
  worker-0:
    <<: *worker
    environment: {<<: *worker-environment, RANK: "0"}
  worker-1:
    <<: *worker
    environment: {<<: *worker-environment, RANK: "1"}
