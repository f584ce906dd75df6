# CPU image: docker build -f docker/Dockerfile -t maculens:cpu .
# GPU image: docker build -f docker/Dockerfile -t maculens:gpu --build-arg RUNTIME=gpu .
# The gpu extra brings CUDA and cuDNN as wheels, so the two share a base; the host gives the driver.
FROM python:3.12-slim AS build
# Several extras may be named: cpu,heidelberg
ARG RUNTIME=cpu
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY service service
COPY training training
COPY models models
RUN python -m venv /opt/maculens && /opt/maculens/bin/pip install --no-cache-dir ".[${RUNTIME}]"

FROM python:3.12-slim
COPY --from=build /opt/maculens /opt/maculens
ENV PATH=/opt/maculens/bin:$PATH \
    MACULENS_HOST=0.0.0.0 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
EXPOSE 8000
HEALTHCHECK --start-period=30s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health/ready')"]
ENTRYPOINT ["maculens"]
CMD ["serve"]
