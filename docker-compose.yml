# Written by `make docker-compose.yml`.
#   docker compose up                  runs the federation, and leaves its run folder in ./run
#   docker compose --profile gpu up    the same, with the sites on an NVIDIA GPU
#   docker compose down                removes the containers
# The sites' privacy ledgers are in ./state. Keep them for as long as the records are in use.
# Set TABIR_USER to your own UID:GID if it is not 1000:1000.
name: tabir
services:
  provision:
    image: tabir-server
    pull_policy: never
    build: {context: ., dockerfile: deploy/Dockerfile, target: server}
    command: [provision, /parties, --host, coordinator, --hand-over, /own, --to, '${TABIR_USER:-1000:1000}', --demo]
    user: '0'
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER]
    network_mode: none
    healthcheck: {disable: true}
    volumes: ['coordinator-secrets:/parties/coordinator', 'site-0-secrets:/parties/site-0', 'site-1-secrets:/parties/site-1',
      'site-2-secrets:/parties/site-2', 'site-3-secrets:/parties/site-3', 'site-4-secrets:/parties/site-4', './run:/own/run',
      './state/site-0:/own/site-0', './state/site-1:/own/site-1', './state/site-2:/own/site-2', './state/site-3:/own/site-3',
      './state/site-4:/own/site-4']
  coordinator:
    image: tabir-server
    pull_policy: never
    command: [server, /secrets/job.toml, --identity, /secrets, --test, /secrets/data.npz, --listen, '0.0.0.0:8443', --out,
      /out]
    user: ${TABIR_USER:-1000:1000}
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    restart: on-failure:5
    depends_on:
      provision: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, tabir, status, /out, --check]
      interval: 15s
      timeout: 10s
      start_period: 5m
    volumes: ['coordinator-secrets:/secrets:ro', './run:/out']
  site-0:
    image: tabir-client
    pull_policy: never
    build: {context: ., dockerfile: deploy/Dockerfile, target: client}
    command: [client, /secrets/job.toml, --identity, /secrets, --data, /secrets/data.npz, --server, 'coordinator:8443',
      --state, /state, --device, cpu]
    user: ${TABIR_USER:-1000:1000}
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    restart: on-failure:5
    depends_on:
      provision: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, tabir, status, /state, --check]
      interval: 15s
      timeout: 10s
      start_period: 5m
    volumes: ['site-0-secrets:/secrets:ro', './state/site-0:/state']
    environment: {TABIR_MAX_EPSILON: '${TABIR_MAX_EPSILON:-}'}
    profiles: ['']
  site-1:
    image: tabir-client
    pull_policy: never
    command: [client, /secrets/job.toml, --identity, /secrets, --data, /secrets/data.npz, --server, 'coordinator:8443',
      --state, /state, --device, cpu]
    user: ${TABIR_USER:-1000:1000}
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    restart: on-failure:5
    depends_on:
      provision: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, tabir, status, /state, --check]
      interval: 15s
      timeout: 10s
      start_period: 5m
    volumes: ['site-1-secrets:/secrets:ro', './state/site-1:/state']
    environment: {TABIR_MAX_EPSILON: '${TABIR_MAX_EPSILON:-}'}
    profiles: ['']
  site-2:
    image: tabir-client
    pull_policy: never
    command: [client, /secrets/job.toml, --identity, /secrets, --data, /secrets/data.npz, --server, 'coordinator:8443',
      --state, /state, --device, cpu]
    user: ${TABIR_USER:-1000:1000}
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    restart: on-failure:5
    depends_on:
      provision: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, tabir, status, /state, --check]
      interval: 15s
      timeout: 10s
      start_period: 5m
    volumes: ['site-2-secrets:/secrets:ro', './state/site-2:/state']
    environment: {TABIR_MAX_EPSILON: '${TABIR_MAX_EPSILON:-}'}
    profiles: ['']
  site-3:
    image: tabir-client
    pull_policy: never
    command: [client, /secrets/job.toml, --identity, /secrets, --data, /secrets/data.npz, --server, 'coordinator:8443',
      --state, /state, --device, cpu]
    user: ${TABIR_USER:-1000:1000}
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    restart: on-failure:5
    depends_on:
      provision: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, tabir, status, /state, --check]
      interval: 15s
      timeout: 10s
      start_period: 5m
    volumes: ['site-3-secrets:/secrets:ro', './state/site-3:/state']
    environment: {TABIR_MAX_EPSILON: '${TABIR_MAX_EPSILON:-}'}
    profiles: ['']
  site-4:
    image: tabir-client
    pull_policy: never
    command: [client, /secrets/job.toml, --identity, /secrets, --data, /secrets/data.npz, --server, 'coordinator:8443',
      --state, /state, --device, cpu]
    user: ${TABIR_USER:-1000:1000}
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    restart: on-failure:5
    depends_on:
      provision: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, tabir, status, /state, --check]
      interval: 15s
      timeout: 10s
      start_period: 5m
    volumes: ['site-4-secrets:/secrets:ro', './state/site-4:/state']
    environment: {TABIR_MAX_EPSILON: '${TABIR_MAX_EPSILON:-}'}
    profiles: ['']
  site-0-gpu:
    image: tabir-client-cuda
    pull_policy: never
    build:
      context: .
      dockerfile: deploy/Dockerfile
      target: client
      args: {TORCH: cuda}
    command: [client, /secrets/job.toml, --identity, /secrets, --data, /secrets/data.npz, --server, 'coordinator:8443',
      --state, /state, --device, cuda]
    user: ${TABIR_USER:-1000:1000}
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    restart: on-failure:5
    depends_on:
      provision: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, tabir, status, /state, --check]
      interval: 15s
      timeout: 10s
      start_period: 5m
    volumes: ['site-0-secrets:/secrets:ro', './state/site-0:/state']
    environment: {TABIR_MAX_EPSILON: '${TABIR_MAX_EPSILON:-}'}
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
          - driver: nvidia
            count: 1
            capabilities: [gpu]
  site-1-gpu:
    image: tabir-client-cuda
    pull_policy: never
    command: [client, /secrets/job.toml, --identity, /secrets, --data, /secrets/data.npz, --server, 'coordinator:8443',
      --state, /state, --device, cuda]
    user: ${TABIR_USER:-1000:1000}
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    restart: on-failure:5
    depends_on:
      provision: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, tabir, status, /state, --check]
      interval: 15s
      timeout: 10s
      start_period: 5m
    volumes: ['site-1-secrets:/secrets:ro', './state/site-1:/state']
    environment: {TABIR_MAX_EPSILON: '${TABIR_MAX_EPSILON:-}'}
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
          - driver: nvidia
            count: 1
            capabilities: [gpu]
  site-2-gpu:
    image: tabir-client-cuda
    pull_policy: never
    command: [client, /secrets/job.toml, --identity, /secrets, --data, /secrets/data.npz, --server, 'coordinator:8443',
      --state, /state, --device, cuda]
    user: ${TABIR_USER:-1000:1000}
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    restart: on-failure:5
    depends_on:
      provision: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, tabir, status, /state, --check]
      interval: 15s
      timeout: 10s
      start_period: 5m
    volumes: ['site-2-secrets:/secrets:ro', './state/site-2:/state']
    environment: {TABIR_MAX_EPSILON: '${TABIR_MAX_EPSILON:-}'}
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
          - driver: nvidia
            count: 1
            capabilities: [gpu]
  site-3-gpu:
    image: tabir-client-cuda
    pull_policy: never
    command: [client, /secrets/job.toml, --identity, /secrets, --data, /secrets/data.npz, --server, 'coordinator:8443',
      --state, /state, --device, cuda]
    user: ${TABIR_USER:-1000:1000}
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    restart: on-failure:5
    depends_on:
      provision: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, tabir, status, /state, --check]
      interval: 15s
      timeout: 10s
      start_period: 5m
    volumes: ['site-3-secrets:/secrets:ro', './state/site-3:/state']
    environment: {TABIR_MAX_EPSILON: '${TABIR_MAX_EPSILON:-}'}
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
          - driver: nvidia
            count: 1
            capabilities: [gpu]
  site-4-gpu:
    image: tabir-client-cuda
    pull_policy: never
    command: [client, /secrets/job.toml, --identity, /secrets, --data, /secrets/data.npz, --server, 'coordinator:8443',
      --state, /state, --device, cuda]
    user: ${TABIR_USER:-1000:1000}
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    restart: on-failure:5
    depends_on:
      provision: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, tabir, status, /state, --check]
      interval: 15s
      timeout: 10s
      start_period: 5m
    volumes: ['site-4-secrets:/secrets:ro', './state/site-4:/state']
    environment: {TABIR_MAX_EPSILON: '${TABIR_MAX_EPSILON:-}'}
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
          - driver: nvidia
            count: 1
            capabilities: [gpu]
volumes:
  coordinator-secrets: {}
  site-0-secrets: {}
  site-1-secrets: {}
  site-2-secrets: {}
  site-3-secrets: {}
  site-4-secrets: {}
networks:
  default: {internal: true}
