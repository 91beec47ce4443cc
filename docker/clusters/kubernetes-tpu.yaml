# A TPU v5e slice of 16 chips on GKE: four hosts with four chips each. Change the image, and the lines marked "slice".
apiVersion: v1
kind: Service
metadata:
  name: train-tpu
spec:
  clusterIP: None  # headless: pod N is train-tpu-N.train-tpu
  publishNotReadyAddresses: true
  selector:
    job-name: train-tpu
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train-tpu
spec:
  # From an Indexed Job with a subdomain, GKE fills in TPU_WORKER_ID and TPU_WORKER_HOSTNAMES.
  completionMode: Indexed
  completions: 4  # slice: hosts
  parallelism: 4  # slice: hosts
  backoffLimit: 0  # a single new pod could not rejoin the others
  template:
    spec:
      subdomain: train-tpu
      restartPolicy: Never
      terminationGracePeriodSeconds: 45  # more than the 30 s that ranks get between SIGTERM and SIGKILL
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice  # slice
        cloud.google.com/gke-tpu-topology: 4x4  # slice
      tolerations:
        - key: google.com/tpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: train
          image: registry.example.com/spawnsafe:tpu
          args: [python, /opt/spawnsafe/multinode.py, --xla]  # `command` would replace tini
          env:
            - name: PJRT_DEVICE
              value: TPU
          resources:
            limits:
              google.com/tpu: 4  # slice: all the chips of one host
