# A fleet on one machine. See docs/deploying.md.
name: rollstream

x-rollstream: &rollstream
  image: ${ROLLSTREAM_IMAGE:-rollstream}
  pull_policy: never
  environment:
    REDIS_URL: redis://redis:6379
  depends_on:
    redis: { condition: service_healthy }
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: ["/tmp:exec,mode=1777"]
  restart: unless-stopped

x-worker: &worker
  <<: *rollstream
  # Five seconds longer than the drain, which leaves time to hand the remaining work back.
  stop_grace_period: 30s
  healthcheck:
    test: [CMD, python3, -c, "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9100); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
    interval: 5s
    start_period: 60s

# A variable with no value is taken from your shell, if it is set there. For others, write deploy/.env.
x-keys: &keys
  env_file: [{ path: .env, required: false }]
  environment:
    REDIS_URL: redis://redis:6379
    OPENAI_API_KEY:
    ANTHROPIC_API_KEY:
    PRIME_API_KEY:
    MODAL_TOKEN_ID:
    MODAL_TOKEN_SECRET:

services:
  # It has no password, so its port is not published.
  redis:
    image: ${REDIS_IMAGE:-redis:8}
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory, "${REDIS_MEMORY:-2gb}", --maxmemory-policy, noeviction, --protected-mode, "no", --dir, /data]
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 2s
      start_period: 300s
    restart: unless-stopped

  session:
    <<: [*keys, *worker]
    command: [worker, session, --concurrency, "${SESSIONS:-32}", --drain, "25", --metrics-port, "9100"]
    # Boxes of the subprocess runtime, and the kits for remote ones, are too large to keep in memory.
    tmpfs: []
    read_only: false
    # A worker may take this long to remove its remote boxes.
    stop_grace_period: 60s

  scorer:
    <<: [*keys, *worker]
    command: [worker, scorer, --drain, "25", --metrics-port, "9100"]

  sink:
    <<: *worker
    # One service builds the image that all of them use.
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args: [PYTHON_IMAGE, NODE_IMAGE, EXTRAS, PRESETS]
    pull_policy: build
    command: [worker, sink, --out, /data/runs, --drain, "25", --metrics-port, "9100"]
    volumes: ["runs:/data/runs"]

  dashboard:
    <<: *rollstream
    command: [dashboard, /data/runs, --host, 0.0.0.0]
    volumes: ["runs:/data/runs:ro"]
    ports: ["127.0.0.1:${DASHBOARD_PORT:-8700}:8700"]

  # For `docker compose run client submit ...`. It sees the folder from which you run that.
  client:
    <<: *rollstream
    profiles: [client]
    restart: "no"
    working_dir: /project
    volumes: ["runs:/data/runs:ro", "${PWD}:/project:ro"]

volumes:
  redis:
  runs:
