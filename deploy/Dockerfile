# planbus and one app. From the repository's root: docker build -f deploy/Dockerfile .
FROM python:3.11-slim AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY schemas schemas
COPY bus bus
COPY services services
RUN python -m venv /opt/planbus && /opt/planbus/bin/pip install -c constraints.txt ".[console,models,mcp,otel]"
ARG APP=deploy/sample
COPY ${APP} /app
WORKDIR /app
RUN if [ -f requirements.txt ]; then /opt/planbus/bin/pip install -r requirements.txt; fi && chmod -R a+rX /app

FROM python:3.11-slim
COPY --from=build /opt/planbus /opt/planbus
COPY --from=build /app /app
ENV PATH=/opt/planbus/bin:$PATH HOME=/tmp PYTHONUNBUFFERED=1 PLANBUS_HEALTH=0.0.0.0:8080
WORKDIR /app
# A number, which Kubernetes can tell from root. It owns no file, so a tool cannot change the code.
USER 10001:10001
EXPOSE 8080
ENTRYPOINT ["planbus"]
CMD ["--help"]
