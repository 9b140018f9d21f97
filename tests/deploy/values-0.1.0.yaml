# The defaults of chart 0.1.0, which `helm upgrade --reuse-values` puts in place of today's.
image:
  repository: ""
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []
modelServers:
  matchLabels: {}
  targetPorts:
    - number: 8000
  protocol: http
  metricsPort: 0
gateway:
  mode: envoy-gateway
  name: inference-gateway
  namespace: ""
  sectionName: ""
  hostnames: []
  matches: []
  clientTrafficPolicy: true
  idleSeconds: 1800
responseBodies: false
maxBodySize: 64Mi
transport: ""
config:
pluginFiles: {}
objectives: []
flags: {}
env: []
inferencePool:
  create: false
  objectiveGroup: llm-d.ai
replicas: 1
leaderElection: false
state:
  urlSecret: ""
  tlsSecret: ""
  valkey:
    enabled: false
    image: docker.io/valkey/valkey:9.1.0
    password: ""
    resources:
      requests: {cpu: 50m, memory: 128Mi}
      limits: {memory: 512Mi}
drainSeconds: 120
podDisruptionBudget:
  enabled: true
tls:
  secretName: ""
metrics:
  auth: true
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
networkPolicy:
  enabled: false
  from: []
  metricsFrom: []
sidecar:
  image: docker.io/envoyproxy/envoy:distroless-v1.40.2
  address: 0.0.0.0
  port: 8080
  serviceType: ClusterIP
  concurrency: 2
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 2Gi}
externalPicker: ""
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
