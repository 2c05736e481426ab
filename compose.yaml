# The three secrets come from .env; docs/operations/deployment.md shows how to make it.
name: faceroute

services:
  faceroute:
    build: .
    environment:
      FACEROUTE_DATABASE_URL: postgresql://faceroute@database/faceroute
      # Apart from the URL, a password needs no escaping.
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
      FACEROUTE_MASTER_KEY: ${FACEROUTE_MASTER_KEY:?set it in .env}
      # Only while the master key is being changed, or to restore a backup from before a change.
      FACEROUTE_OLD_MASTER_KEY: ${FACEROUTE_OLD_MASTER_KEY:-}
      FACEROUTE_API_KEY: ${FACEROUTE_API_KEY:?set it in .env}
    # Plain HTTP, so only for a TLS proxy on this host.
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["state:/state"]
    # The gallery's bundle is unpacked here.
    tmpfs: [/tmp]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # The service finishes the requests it has for up to 30 s.
    stop_grace_period: 35s
    restart: unless-stopped
    depends_on:
      database: {condition: service_healthy}

  database:
    image: postgres:17
    # The service has a worker for each core, and each worker takes up to six connections.
    command: [postgres, -c, max_connections=800]
    environment:
      POSTGRES_USER: faceroute
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the server that sets up a new volume listens only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, faceroute]
      interval: 5s
      start_period: 60s
    restart: unless-stopped

volumes:
  state:
  database:
