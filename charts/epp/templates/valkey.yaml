{{- $valkey := .Values.state.valkey }}
{{- if $valkey.enabled }}
{{- $name := print (include "epp.name" .) "-valkey" }}
{{- $labels := dict "app.kubernetes.io/name" "epp-valkey" "app.kubernetes.io/instance" .Release.Name | toJson }}
{{- $password := $valkey.password | default (include "epp.keptSecret" (list . $name "password")) }}
apiVersion: v1
kind: Secret
{{ include "epp.metadata" (list . $name) }}
data:
  password: {{ b64enc $password | quote }}
  url: {{ printf "valkey://:%s@%s.%s.svc:6379" $password $name .Release.Namespace | b64enc | quote }}
  valkey.conf: {{ printf "requirepass %s\nsave \"\"\nmaxmemory 256mb\nmaxmemory-policy allkeys-lru\n" $password | b64enc | quote }}
---
apiVersion: v1
kind: Service
{{ include "epp.metadata" (list . $name) }}
spec:
  selector: {{ $labels }}
  ports:
    - {name: valkey, port: 6379}
---
apiVersion: apps/v1
kind: Deployment
{{ include "epp.metadata" (list . $name) }}
spec:
  # Two at once would split the replicas between them.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
      annotations:
        checksum/password: {{ sha256sum $valkey.password | quote }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $field, $value := dict "imagePullSecrets" .Values.image.pullSecrets | merge (pick .Values "nodeSelector" "tolerations") }}
      {{- if $value }}
      {{- dict $field $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: valkey
          image: {{ $valkey.image | quote }}
          command: [valkey-server, /etc/valkey/valkey.conf]
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
          resources:
            {{- toYaml $valkey.resources | nindent 12 }}
          {{- include "epp.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/valkey, readOnly: true}
      volumes:
        - name: config
          secret: {secretName: {{ $name }}}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "epp.metadata" (list . $name) }}
spec:
  podSelector:
    matchLabels: {{ $labels }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 6379
      from:
        - podSelector:
            matchLabels:
              {{- include "epp.selector" . | nindent 14 }}
{{- end }}
{{- end }}
