FROM python:3.11-slim

# `cuda`, `xgrammar`, or both with a comma.
ARG EXTRAS=""
# Triton compiles its launchers as it runs.
RUN case "$EXTRAS" in *cuda*) \
        apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*;; \
    esac

RUN --mount=type=bind,target=/source,rw \
    pip install --no-cache-dir --constraint /source/requirements.lock "/source${EXTRAS:+[$EXTRAS]}"

RUN useradd --uid 1000 --create-home --home-dir /cache engine
USER 1000
ENV HOME=/cache XDG_CACHE_HOME=/cache
VOLUME /cache

EXPOSE 8000
HEALTHCHECK --start-period=10m \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["actors-engine", "serve", "--host", "0.0.0.0"]
