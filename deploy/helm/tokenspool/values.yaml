# The chart's values. docs/operate/kubernetes.md has an example.
#
# Several parts take these:
#   options    the command's options, as in docs/reference/configuration.md: {max-queued: 20000}
#   env        further variables, in a container's own form. Secrets go here, and not in options.
#   pod        fields of the pod: nodeSelector, tolerations, affinity, topologySpreadConstraints,
#              priorityClassName, runtimeClassName, schedulerName or serviceAccountName
#   resources  the container's requests and limits

# One set of workers for each entry. An entry can override anything under `worker`.
#   qwen:
#     model: Qwen/Qwen3-8B     # on the Hugging Face hub, or a path in one of `volumes`
#     name: qwen               # what clients call it; by default, `model`
#     adapters: {legal: acme/legal-lora}
#     options: {revision: COMMIT, context: 32768}
models: {}

worker:
  # Built from the Dockerfile's `worker` target.
  image: ""
  # For each worker, which spreads its layers over them. With 0 it runs on the CPU.
  gpus: 1
  gpuResource: nvidia.com/gpu
  # While autoscaling is off.
  replicas: 1
  autoscaling:
    # It needs KEDA in the cluster.
    enabled: false
    minReplicas: 0
    maxReplicas: 4
    # A worker is asked for with every so many jobs and batch lines.
    backlogPerWorker: 64
    # How long the backlog must have been smaller before a worker is stopped.
    cooldownSeconds: 300
  # How long a worker may take to download and load its model, before it is started again.
  loadSeconds: 3600
  # The volume for weights, kernels and engines, such as {persistentVolumeClaim: {claimName: models}}.
  # Workers on several nodes need a ReadWriteMany claim. With none, each pod downloads its own.
  cache: {}
  # The size of /dev/shm, which vLLM uses.
  sharedMemory: 2Gi
  # A Secret whose key `token` opens gated models.
  hfTokenSecret: ""
  volumes: []
  volumeMounts: []
  options: {}
  env: []
  pod: {}
  podAnnotations: {}
  # A worker on the CPU sizes itself by its limits, and with none takes the whole node.
  resources:
    requests: {cpu: "2", memory: 8Gi}

# For each model, a Job without a GPU has it take jobs before its first worker has run.
publisher:
  enabled: true
  pod: {}
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 6Gi}

api:
  # Built from the Dockerfile's `api` target.
  image: ""
  # Each uses one core.
  replicas: 2
  # How long a stopping API waits for the requests that cannot be resumed.
  graceSeconds: 25
  serviceType: ClusterIP
  options: {}
  env: []
  pod: {}
  podAnnotations: {}
  resources:
    requests: {cpu: 500m, memory: 512Mi}

redis:
  # A Secret whose key `url` names a Redis of your own. The chart then runs none.
  urlSecret: ""
  image: redis:8.2
  # New work is refused above 80% of this. Give it twice as much memory, and four times the disk.
  maxmemory: 2gb
  storage: 10Gi
  storageClass: ""
  pod: {}
  resources:
    requests: {cpu: "1", memory: 4Gi}

# The archive, to which ended jobs move.
postgresql:
  # With false, everything stays in Redis.
  enabled: true
  # A Secret whose key `url` names a database of your own. The chart then runs none.
  urlSecret: ""
  image: postgres:17
  storage: 50Gi
  storageClass: ""
  pod: {}
  resources:
    requests: {cpu: 250m, memory: 512Mi}

# A Secret of your own, in place of the one that the chart makes. Its keys are api-key, metrics-key,
# redis-password (of letters and digits) and postgresql-password.
# Tools that render with `helm template`, such as Argo CD, need it, or each run makes new passwords.
existingSecret: ""

imagePullSecrets: []
imagePullPolicy: IfNotPresent

ingress:
  enabled: false
  host: ""
  className: ""
  # A Secret with the host's certificate. Without one, keys and prompts travel in the clear.
  tlsSecret: ""
  # These are ingress-nginx's. Another controller needs its own for the same ends.
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    # A call that does not stream is silent until its job ends.
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    # A batch's file may have 200 MB.
    nginx.ingress.kubernetes.io/proxy-body-size: 210m
    # A URL may hold a job's token.
    nginx.ingress.kubernetes.io/enable-access-log: "false"

# Only the API and the workers reach Redis, only the API reaches PostgreSQL, and nothing a worker.
networkPolicy:
  enabled: true
  # The peers that may reach the API, which must include KEDA. With none, all may.
  apiFrom: []
