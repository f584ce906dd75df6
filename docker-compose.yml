# On the CPU:             docker compose up
# On a GPU:               docker compose up maculens-gpu
# With Prometheus:        docker compose --profile monitoring up
# With a C-STORE bridge:  docker compose up bridge     (see docs/pacs.md)
x-locked: &locked
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-service: &service
  <<: *locked
  image: maculens:cpu
  build: { context: ., dockerfile: docker/Dockerfile }
  stop_grace_period: 2m
  mem_limit: ${MEMORY:-4g} # a volume of 1 GB must fit beside the workers

# Keys are optional only because the port is published on the host's loopback alone.
x-local: &local
  MACULENS_GATEWAY_AUTH: "true"
  MACULENS_API_KEYS: ${MACULENS_API_KEYS:-}
  MACULENS_WORKERS: ${WORKERS:-2} # in each replica. Each takes about 0.5 GB.

x-gateway: &gateway
  <<: *locked
  image: nginx:1.28-alpine
  user: "101"
  mem_limit: 4500m
  entrypoint: [nginx, -p, /tmp, -c, /etc/maculens/nginx.conf, -e, stderr]
  volumes: ["./deploy/nginx:/etc/maculens:ro"]
  tmpfs: ["/tmp:size=4g"] # uploads wait here, in memory, so that a second replica can be tried
  ports: ["127.0.0.1:8000:8000"]

services:
  maculens:
    <<: *gateway
    depends_on:
      replica: { condition: service_healthy, restart: true }

  replica:
    <<: *service
    environment: *local
    deploy: { replicas: "${REPLICAS:-2}" }

  maculens-gpu:
    <<: *gateway
    profiles: [gpu]
    depends_on:
      replica-gpu: { condition: service_healthy, restart: true }

  replica-gpu:
    <<: *service
    profiles: [gpu]
    image: maculens:gpu
    build: { context: ., dockerfile: docker/Dockerfile, args: { RUNTIME: gpu } }
    environment: { <<: *local, MACULENS_DEVICE: cuda }
    mem_limit: ${MEMORY:-16g}
    networks: { default: { aliases: [replica] } }
    deploy:
      replicas: ${REPLICAS:-2}
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  prometheus:
    <<: *locked
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    mem_limit: 1g
    volumes: ["./deploy/monitoring:/etc/prometheus:ro", "metrics:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  # The watcher: it reports the studies that the bridge has received.
  maculens-pacs:
    <<: *service
    profiles: [pacs]
    command: [watch, --metrics-port, "8000"]
    environment:
      MACULENS_SETTLE: ${SETTLE:-60}
      MACULENS_ARCHIVE_AET: ${ARCHIVE_AET:-}
      MACULENS_ARCHIVE_HOST: ${ARCHIVE_HOST:-}
      MACULENS_ARCHIVE_PORT: ${ARCHIVE_PORT:-}
      MACULENS_PACS_URL: http://bridge:8042/dicom-web
      MACULENS_PACS_USERNAME: maculens
      MACULENS_PACS_PASSWORD: ${BRIDGE_SECRET:-}

  bridge:
    profiles: [pacs]
    build: docker/bridge
    depends_on:
      maculens-pacs: { condition: service_healthy }
    ports: ["4242:4242"]
    environment: [BRIDGE_SECRET]
    mem_limit: 4g
    volumes: ["bridge:/var/lib/orthanc/db-v6"]
    restart: unless-stopped

volumes:
  bridge:
  metrics:
