# On the CPU:             docker compose up
# On a GPU:               docker compose up maculens-gpu
# With a C-STORE bridge:  docker compose up bridge     (see docs/pacs.md)
x-service: &service
  image: maculens:cpu
  build: { context: ., dockerfile: docker/Dockerfile }
  read_only: true
  cap_drop: [ALL]
  restart: unless-stopped

# Keys are optional only because the port is published on the host's loopback alone.
x-local: &local
  MACULENS_GATEWAY_AUTH: "true"
  MACULENS_API_KEYS: ${MACULENS_API_KEYS:-}

services:
  maculens:
    <<: *service
    ports: ["127.0.0.1:8000:8000"]
    environment: *local

  maculens-gpu:
    <<: *service
    profiles: [gpu]
    image: maculens:gpu
    build: { context: ., dockerfile: docker/Dockerfile, args: { RUNTIME: gpu } }
    ports: ["127.0.0.1:8000:8000"]
    environment: { <<: *local, MACULENS_DEVICE: cuda }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  # Without BRIDGE_SECRET this has no key, so it refuses to start, and the bridge with it.
  maculens-pacs:
    <<: *service
    profiles: [pacs]
    environment:
      MACULENS_API_KEYS: ${BRIDGE_SECRET:-}
      MACULENS_PACS_URL: http://bridge:8042/dicom-web
      MACULENS_PACS_USERNAME: maculens
      MACULENS_PACS_PASSWORD: ${BRIDGE_SECRET:-}

  bridge:
    profiles: [pacs]
    build: docker/bridge
    depends_on:
      maculens-pacs: { condition: service_healthy }
    ports: ["4242:4242"]
    environment: [BRIDGE_SECRET, ARCHIVE_AET, ARCHIVE_HOST, ARCHIVE_PORT]
    volumes: ["bridge:/var/lib/orthanc/db-v6"]
    restart: unless-stopped

volumes:
  bridge:
