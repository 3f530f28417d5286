# Runs the demo job: a small network that leaks, serving its page and /metrics on port 19400.
# BASE is any image with Python 3.10 or newer, its venv module and useradd.
ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS build
# The demo needs no GPU. Point this at PyTorch's index of CPU builds to save several gigabytes.
ARG PIP_EXTRA_INDEX_URL
RUN python3 -m venv /opt/gradwatch
COPY . /source
RUN /opt/gradwatch/bin/pip install --no-cache-dir "/source[demo]"

FROM ${BASE}
RUN useradd --create-home --uid 10001 gradwatch
COPY --from=build /opt/gradwatch /opt/gradwatch
# Every interface of the container, so that a published port works: docker run -p 127.0.0.1:19400:19400
ENV PATH=/opt/gradwatch/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    GRADWATCH_METRICS_HOST=0.0.0.0
USER 10001
WORKDIR /home/gradwatch
EXPOSE 19400
# As process 1, Python would ignore SIGTERM.
STOPSIGNAL SIGINT
ENTRYPOINT ["gradwatch"]
CMD ["demo", "--hold"]
