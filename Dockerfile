FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/faceroute \
 && /opt/faceroute/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.11-slim
RUN useradd --uid 10001 --create-home faceroute \
 && install --directory --owner faceroute --group faceroute --mode 700 /state
COPY --from=build /opt/faceroute /opt/faceroute
ENV PATH=/opt/faceroute/bin:$PATH FACEROUTE_HOME=/state
USER 10001
VOLUME /state
EXPOSE 8000

# The first start downloads the models. http.client, unlike urllib, ignores a proxy in the environment.
HEALTHCHECK --interval=15s --timeout=5s --start-period=120s \
  CMD ["python", "-c", "from http.client import HTTPConnection as C; c = C('127.0.0.1', 8000); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]

ENTRYPOINT ["faceroute"]
CMD ["serve", "--host", "0.0.0.0"]
