FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends orthanc orthanc-dicomweb \
    && rm -rf /var/lib/apt/lists/*
COPY orthanc.json route.lua /etc/bridge/
USER orthanc
EXPOSE 4242
CMD ["/usr/sbin/Orthanc", "/etc/bridge/orthanc.json"]
