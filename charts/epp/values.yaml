image:
  # Required. Build it from the project's Dockerfile.
  repository: ""
  # The chart's appVersion if empty. "1.2.3@sha256:..." pins a digest.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

modelServers:
  # Required. The labels of the model-server pods, which are in the release's namespace.
  matchLabels: {}
  # Each port of each pod is one endpoint.
  targetPorts:
    - number: 8000
  # http or grpc. For servers that speak both, install the chart twice.
  protocol: http
  # Where their metrics are, if not on the target port.
  metricsPort: 0

gateway:
  # envoy-gateway: plain Envoy Gateway.
  # ai-gateway: an InferencePool, for Envoy AI Gateway and other conformant gateways.
  # sidecar: an Envoy in the picker's pod, with no gateway.
  mode: envoy-gateway
  # What implements the Gateway in ai-gateway mode: envoy, istio (untried) or other. If empty: envoy, unless
  # clientTrafficPolicy is off and the cluster lacks Envoy Gateway's CRDs.
  provider: ""
  # The Gateway that the route attaches to. The chart does not create it.
  name: inference-gateway
  # The release's if empty.
  namespace: ""
  # One listener of it, or all if empty.
  sectionName: ""
  hostnames: []
  # The route's matches, as in an HTTPRoute or a GRPCRoute. Every request if empty.
  matches: []
  # Turn this off to bring your own route, such as an AIGatewayRoute. The chart's policies attach to the name RELEASE-epp.
  createRoute: true
  # Lets requests of up to maxBodySize through the whole Gateway. The policy must be in the Gateway's namespace, so turn
  # this off if that is another one. Turn it off too if the Gateway has a policy of its own and you use `helm template`.
  clientTrafficPolicy: true
  # These two loosen a guard for every route on the Gateway. They let through headers such as session_id, and %2F in a
  # model's name in a path. A sidecar allows both.
  allowUnderscoresInHeaders: false
  allowEscapedSlashes: false
  # In envoy-gateway mode, the picker takes the place of a Gateway-wide policy's external processors on this route.
  # Repeat that policy's `extProc` list here to run them ahead of the picker, or write [] to do without them.
  extProc:
  # In envoy-gateway mode, lets requests wait in the picker while the pool has no pod. Envoy may send a request to this
  # IP address, so nothing must answer there: 192.0.2.1, for example.
  placeholderAddress: ""
  # How long a request may be silent, in the queue or at its server. There is no limit on its whole length.
  idleSeconds: 1800

# Send response bodies through the picker. That costs CPU for each chunk, and gives token usage and time to first token.
# Triton's gRPC clients need it in front of TorchServe, whose answers the picker converts.
responseBodies: false
maxBodySize: 64Mi
# The picker's gRPC server: direct or grpcio.
transport: direct

# An EndpointPickerConfig, as YAML or as text (--set-file). The picker's default if empty.
config:
# Holds requests in the picker when sending them would overload the servers or thrash their caches. Adds to `config`.
adaptiveAdmission:
  enabled: false
  # Optional targets for the time to the first token and for each later one, such as 5s and 50ms.
  ttft: ""
  tpot: ""
  # Refuse at once a request that cannot meet them.
  refuse: false
# Learn what each vLLM or SGLang server has cached from its KV events. Adds to `config`.
kvEvents:
  enabled: false
  # The picker connects to this port of each server, which publishes on tcp://*:PORT.
  port: 5557
  # Where the servers replay events that were missed, if they do.
  replayPort: 0
  # The servers connect to tcp://RELEASE-epp-kv-events:PORT instead. Only one replica gets each server's events.
  listen: false
  # A vLLM render server, to match prompts by their tokens.
  renderUrl: ""
# Running pickers take up a changed config or shadow config, and keep what they have learned. Otherwise pods are replaced.
watchConfig: false
# A second config that plans requests without routing them, to see where it would choose otherwise.
shadow:
  config:
  # The share of requests that it sees.
  sample: 1
# Python modules that the config can name, by file name: {my_plugins.py: "import epp ..."}.
pluginFiles: {}
# Priorities that requests ask for by name: [{name: batch, priority: -1}].
objectives: []
# Turn this off to ignore the headers by which a client sets its priority, tenant, SLO or model, or probes the cache.
trustClientHeaders: true
# Headers that the gateway always writes before the picker runs, for objective, tenant, slo-ttft, slo-tpot or
# model-rewrite: {tenant: x-client-id}.
gatewayHeaders: {}
# Turn this off to refuse calls that load or unload a model or an adapter.
modelManagement: true
# More flags, without their dashes: {v: 4}.
flags: {}
env: []

inferencePool:
  # Find pods through an InferencePool with the release's name, which needs its CRD. ai-gateway mode always does.
  create: false
  # The API group of InferenceObjectives, when there is an InferencePool.
  objectiveGroup: llm-d.ai

replicas: 1
# Active-passive: only the leader is ready.
leaderElection: false
# Active-active: replicas share what they know through Valkey or Redis. Set `urlSecret` or `valkey.enabled`.
state:
  # A Secret whose key `url` holds valkey[s]://[[USER]:PASSWORD@]HOST[:PORT][/DB].
  urlSecret: ""
  # A Secret to mount at /etc/epp/state-tls, for the URL's ssl_ca_certs, ssl_certfile and ssl_keyfile.
  tlsSecret: ""
  # One Valkey pod for this release, with no disk.
  valkey:
    enabled: false
    image: docker.io/valkey/valkey:9.1.0
    # Generated at install and then kept. Set it if you render with `helm template`, which cannot see the old one.
    password: ""
    resources:
      requests: {cpu: 50m, memory: 128Mi}
      limits: {memory: 512Mi}
# A secret by which replicas know each other's work, in ai-gateway mode and with kvEvents. Generated at install and then
# kept. Set it if you render with `helm template`, which cannot see the old one.
replicaKey: ""
# How long open requests may take once a pod is told to stop.
drainSeconds: 120
podDisruptionBudget:
  # Never made under leaderElection, where followers are not ready and a budget would block every eviction.
  enabled: true

tls:
  # A Secret with tls.crt and tls.key for the ext-proc port, followed as it changes. In envoy-gateway mode it also needs
  # ca.crt, and the name RELEASE-epp.NAMESPACE.svc. Without it, that mode is plain text and ai-gateway is self-signed.
  secretName: ""
  # In envoy-gateway mode, lets an upgrade turn TLS on or off, which fails requests until the pickers are replaced.
  allowInterruption: false

metrics:
  # Check bearer tokens on the metrics port, which needs a ClusterRole.
  auth: true
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
  # A PrometheusRule.
  alerts:
    enabled: false
    labels: {}
    # Where your people can read docs/runbook.md. Each alert links to its entry there.
    runbookUrl: docs/runbook.md
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    # {grafana_dashboard: "1"} if empty.
    labels: {}
  # The labels of this release's series in Prometheus, such as job="epp". Those that the ServiceMonitor gives if empty.
  seriesSelector: ""

# ScaledObjects, which need KEDA and a Prometheus that scrapes the picker.
autoscaling:
  # Settings of KEDA's Prometheus scaler. serverAddress is required.
  prometheus: {}
  # A TriggerAuthentication, if Prometheus needs one: {name: prometheus}.
  authenticationRef: {}
  # Needs adaptiveAdmission.
  modelServers:
    enabled: false
    # Required: {name: vllm}. For anything but a Deployment, give its apiVersion and kind too.
    scaleTargetRef: {}
    # In envoy-gateway mode, 0 needs gateway.placeholderAddress.
    minReplicas: 1
    maxReplicas: 8
    # The share of the servers' capacity to keep in use.
    utilization: 0.7
  # Between `replicas` and maxReplicas.
  picker:
    enabled: false
    maxReplicas: 4
    # How busy to keep each.
    utilization: 0.7

networkPolicy:
  enabled: false
  # Who may reach ext-proc, or in sidecar mode the proxy. If empty: the namespace envoy-gateway-system, for Istio the
  # Gateway's, and in sidecar mode the release's own.
  from: []
  # Who may reach the metrics port. Nobody if empty.
  metricsFrom: []

sidecar:
  image: docker.io/envoyproxy/envoy:distroless-v1.40.2
  # "::" on IPv6 and dual-stack clusters.
  address: 0.0.0.0
  port: 8080
  serviceType: ClusterIP
  # Envoy's worker threads.
  concurrency: 2
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 2Gi}

# For development, in envoy-gateway mode: the IP address of a picker that runs outside the cluster, in place of pods.
externalPicker: ""

# The picker uses one core at most, and gives up to a quarter of its memory limit to the bodies that it holds.
resources:
  requests: {cpu: "1", memory: 512Mi}
  limits: {memory: 2Gi}
podAnnotations: {}
podLabels: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
volumes: []
volumeMounts: []
