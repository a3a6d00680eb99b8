# Required: the image that you built and pushed, with its tag.
image: ""
imagePullSecrets: []
# Required: a Hub id, or a folder in the cache volume.
model: ""
# More flags for the launcher, such as ["--num-replicas", "2"].
args: []
# A Secret whose keys become variables, such as HF_TOKEN and API_KEY.
secret: ""

# Pods, unless autoscaling decides.
pods: 1
# For each pod. By default there is a shard on each.
gpus: 0
# Requests and limits besides the GPUs. Threads and the cache follow the limits.
resources: {}
nodeSelector: {}
tolerations: []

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
  # The number of waiting requests to aim for, for each pod.
  queueSize: 4
