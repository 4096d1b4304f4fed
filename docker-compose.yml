# runtab on PostgreSQL, Redis and Celery. docs/deployment.md says how to make the .env file that this needs.
name: runtab

x-runtab: &runtab
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 35s
  environment:
    RUNTAB_DATABASE_URL: postgres://runtab:${POSTGRES_PASSWORD:?set it in .env}@postgres:5432/runtab
    RUNTAB_REDIS_URL: redis://redis:6379/0
    RUNTAB_SECRET_KEY: ${RUNTAB_SECRET_KEY:?set it in .env}
    RUNTAB_PUBLIC_URL: ${RUNTAB_PUBLIC_URL:-http://127.0.0.1:8740}
    RUNTAB_WEBHOOK_ALLOW_HOSTS: ${RUNTAB_WEBHOOK_ALLOW_HOSTS:-}
    RUNTAB_PRICES_URL: ${RUNTAB_PRICES_URL:-}
    RUNTAB_PROXY_COUNT: ${RUNTAB_PROXY_COUNT:-}
    RUNTAB_OIDC_ISSUER: ${RUNTAB_OIDC_ISSUER:-}
    RUNTAB_OIDC_CLIENT_ID: ${RUNTAB_OIDC_CLIENT_ID:-}
    RUNTAB_OIDC_CLIENT_SECRET: ${RUNTAB_OIDC_CLIENT_SECRET:-}
    RUNTAB_OIDC_ROLES: ${RUNTAB_OIDC_ROLES:-}
    RUNTAB_OIDC_GROUPS_CLAIM: ${RUNTAB_OIDC_GROUPS_CLAIM:-}
    RUNTAB_OIDC_TRUST_EMAILS: ${RUNTAB_OIDC_TRUST_EMAILS:-}
    RUNTAB_PASSWORD_LOGIN: ${RUNTAB_PASSWORD_LOGIN:-}
  depends_on:
    migrate:
      condition: service_completed_successfully
    redis:
      condition: service_healthy

x-jobs-are-running: &jobs-are-running
  test: [CMD, runtab, check-workers]
  interval: 60s
  timeout: 20s
  start_period: 120s

services:
  migrate:
    <<: *runtab
    command: [runtab, migrate, --no-input]
    restart: "no"
    depends_on:
      postgres:
        condition: service_healthy

  web:
    <<: *runtab
    command: [runtab, serve, --host, 0.0.0.0, --port, "8740", --workers, "${RUNTAB_WEB_WORKERS:-2}"]
    ports:
      - ${RUNTAB_LISTEN:-127.0.0.1:8740}:8740
    volumes:
      - data:/data
    healthcheck:
      test: [CMD, python, -c, "import http.client as h; c = h.HTTPConnection('127.0.0.1:8740'); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
      interval: 10s
      timeout: 10s
      start_period: 30s

  worker:
    <<: *runtab
    command: [celery, -A, tracker, worker, --concurrency, "3", --without-mingle, --without-gossip]
    healthcheck: *jobs-are-running

  beat:
    <<: *runtab
    command: [celery, -A, tracker, beat]
    healthcheck: *jobs-are-running

  # Optional: `docker compose --profile gateway up`. docs/gateway.md says what it needs in .env.
  gateway:
    build: .
    init: true
    restart: unless-stopped
    stop_grace_period: 45s
    profiles: [gateway]
    command: [runtab, gateway, --host, 0.0.0.0, --port, "8741"]
    environment:
      RUNTAB_URL: http://web:8740
      RUNTAB_API_KEY: ${RUNTAB_GATEWAY_API_KEY:-}
      RUNTAB_SPOOL_DIR: /data/spool
      OPENAI_API_KEY: ${RUNTAB_GATEWAY_OPENAI_API_KEY:-}
      ANTHROPIC_API_KEY: ${RUNTAB_GATEWAY_ANTHROPIC_API_KEY:-}
      GEMINI_API_KEY: ${RUNTAB_GATEWAY_GEMINI_API_KEY:-}
    ports:
      - ${RUNTAB_GATEWAY_LISTEN:-127.0.0.1:8741}:8741
    volumes:
      - gateway:/data
    depends_on:
      web:
        condition: service_healthy
    healthcheck:
      test: [CMD, python, -c, "import http.client as h; c = h.HTTPConnection('127.0.0.1:8741'); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
      interval: 10s
      timeout: 10s
      start_period: 30s

  postgres:
    image: postgres:15
    restart: unless-stopped
    shm_size: 256mb
    environment:
      POSTGRES_USER: runtab
      POSTGRES_DB: runtab
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP: while the image initializes a new database, it listens only on its Unix socket.
      test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432", -U, runtab]
      interval: 2s
      retries: 60

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --port, "6379", --save, ""] # no persistence is needed
    healthcheck:
      test: [CMD, redis-cli, -p, "6379", ping]
      interval: 2s
      retries: 30

volumes:
  data:
  gateway:
  postgres:
