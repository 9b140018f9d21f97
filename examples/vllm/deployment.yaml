# Two vLLM servers with a small public model, for docs/getting-started.md. Each pod needs one NVIDIA GPU.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      containers:
        - name: vllm
          image: docker.io/vllm/vllm-openai:v0.35.0
          command: [vllm, serve, Qwen/Qwen3-0.6B, --port=8000, --max-model-len=8192, --enable-prompt-tokens-details]
          ports:
            - {name: http, containerPort: 8000}
          # The picker sends requests only to pods that are Ready.
          readinessProbe:
            httpGet: {path: /v1/models, port: http}
            periodSeconds: 5
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
