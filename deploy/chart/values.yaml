# Required: the image that you built and pushed, with its tag.
image: ""
imagePullSecrets: []
# Required: a Hub id, or a folder in the cache volume.
model: ""
# More flags for the launcher, such as ["--num-replicas", "2"].
args: []
# A Secret whose keys become variables, such as HF_TOKEN and API_KEY. With an empty API_KEY, no pod starts.
secret: ""

# Pods, unless autoscaling decides.
pods: 1
# For each pod. By default there is a shard on each.
gpus: 0
# Requests and limits besides the GPUs. Threads and the cache follow the limits.
resources: {}
nodeSelector: {}
tolerations: []

# Whether an update starts a new pod before it stops an old one. That keeps full capacity, but needs room for one more pod.
# true or false. By default it does so only for pods without GPUs.
surge: null

# The size of /dev/shm, which NCCL uses.
sharedMemory: 1Gi
# A PersistentVolumeClaim for the downloads. Without one, each pod downloads the model.
cacheClaim: ""

# How long the download and the load may take together.
startupSeconds: 3600
# How long open requests get when a pod is stopped.
drainSeconds: 90

autoscaling:
  enabled: false
  minPods: 1
  maxPods: 4
  # The open requests, running or waiting, to aim for in each pod. Keep it well below --max-concurrent-requests.
  openRequests: 32

# For the Prometheus Operator. /metrics needs the API key, which the pods' annotations cannot pass on.
podMonitor:
  # true or false. By default there is one if `secret` is set and the cluster knows the kind.
  enabled: null
  # The entry of `secret` that is sent as the key. Make it "" if the Secret has none.
  key: API_KEY
  # Those by which your Prometheus selects its monitors.
  labels: {}
