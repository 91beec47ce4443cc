# Two nodes with eight GPUs each. Change the image, and the lines marked "nodes" and "GPUs".
apiVersion: v1
kind: Service
metadata:
  name: train-gpu
spec:
  clusterIP: None  # headless: pod N is train-gpu-N.train-gpu
  publishNotReadyAddresses: true
  selector:
    job-name: train-gpu
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train-gpu
spec:
  completionMode: Indexed
  completions: 2  # nodes
  parallelism: 2  # nodes
  backoffLimit: 0  # a single new pod could not rejoin the others
  template:
    spec:
      subdomain: train-gpu
      restartPolicy: Never
      terminationGracePeriodSeconds: 45  # more than the 30 s that ranks get between SIGTERM and SIGKILL
      securityContext:
        runAsNonRoot: true
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: train
          image: registry.example.com/spawnsafe:cuda
          args:  # `command` would replace tini
            - python
            - /opt/spawnsafe/multinode.py
            - --nodes=2  # nodes
            - --node-rank=$(NODE_RANK)
            - --endpoint=train-gpu-0.train-gpu:29500
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 8  # GPUs on each node
          volumeMounts:  # for NCCL; spawnsafe's tensors and batches take no room here
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        - name: shared-memory
          emptyDir:
            medium: Memory
            sizeLimit: 1Gi
