# `engine serve` with its CPU kernels prebuilt, so the image has no compiler. docs/serving.md says how to run it.

# As `engine build --cpu` takes it. The default needs AVX2; on Arm, use `portable` or a core's name.
ARG CPU=x86-64-v3

FROM python:3.11-slim-bookworm AS build
ARG CPU
RUN apt-get update && apt-get install --yes --no-install-recommends g++
WORKDIR /source
COPY LICENSE README.md constraints.txt pyproject.toml ./
COPY checks checks
COPY engine engine
COPY templates templates
RUN python -m venv /opt/paddock
RUN /opt/paddock/bin/pip install --no-cache-dir --constraint constraints.txt '.[engine-base]'
RUN ENGINE_CACHE=/opt/paddock/kernels /opt/paddock/bin/engine build --cpu "$CPU"

FROM python:3.11-slim-bookworm
ARG CPU
COPY --from=build /opt/paddock /opt/paddock
RUN install -d -m 1777 /models
ENV PATH=/opt/paddock/bin:$PATH ENGINE_CACHE=/opt/paddock/kernels ENGINE_CPU=$CPU HF_HOME=/models HOME=/models
USER 10001
VOLUME /models
EXPOSE 8000
HEALTHCHECK --start-period=30m CMD ["python", "-c", "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["engine", "serve", "--host", "0.0.0.0"]
CMD ["--help"]
