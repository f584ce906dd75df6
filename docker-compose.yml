# On the CPU: docker compose up
# On a GPU:   docker compose up maculens-gpu
x-service: &service
  ports: ["127.0.0.1:8000:8000"]
  read_only: true
  cap_drop: [ALL]
  restart: unless-stopped

services:
  maculens:
    <<: *service
    image: maculens:cpu
    build: { context: ., dockerfile: docker/Dockerfile }

  maculens-gpu:
    <<: *service
    profiles: [gpu]
    image: maculens:gpu
    build: { context: ., dockerfile: docker/Dockerfile, args: { RUNTIME: gpu } }
    environment: { MACULENS_DEVICE: cuda }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]
