FROM debian:bookworm-slim
# Debian drops a version when it patches it, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends orthanc orthanc-dicomweb \
    && rm -rf /var/lib/apt/lists/*
COPY orthanc.json /etc/bridge/
# The package chooses this user's number.
# hadolint ignore=DL3066
USER orthanc
EXPOSE 4242
CMD ["sh", "-c", ": \"${BRIDGE_SECRET:?set it to a long random password}\" && exec /usr/sbin/Orthanc /etc/bridge/orthanc.json"]
