# An elastic job on Kubernetes 1.29 or later. Put in your image, with aiocoll and train.py, and then:
#
#   kubectl create secret generic train --from-literal token=$(openssl rand -hex 32)
#   kubectl apply -f kubernetes.yaml
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # The default is six failures among all pods, and then the survivors are ended too.
  backoffLimitPerIndex: 20
  # A pod on a dead node never finishes terminating. A podFailurePolicy would make its replacement wait for that.
  podReplacementPolicy: TerminatingOrFailed
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 40 # `aiocoll run` gives its ranks 30, by default
      tolerations: # the default is to wait five minutes for it
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
      containers:
        - name: train
          image: your-image
          command: [aiocoll, run, -n, "2", --store, "train-store:29500", --max-restarts, "20"]
          args: [train.py, --checkpoint, /mnt/checkpoints]
          env:
            - {name: AIOCOLL_TOKEN, valueFrom: {secretKeyRef: {name: train, key: token}}}
            - name: AIOCOLL_JOB
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}}
          resources: {requests: {cpu: 2, memory: 2Gi}}
          volumeMounts: [{name: shared, mountPath: /mnt}]
      volumes: [{name: shared, persistentVolumeClaim: {claimName: train}}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: train}
spec:
  accessModes: [ReadWriteMany] # name a storageClassName if your default one lacks this
  resources: {requests: {storage: 10Gi}}
---
# The store keeps nothing that the job cannot tell its successor, so it may be lost too.
apiVersion: apps/v1
kind: Deployment
metadata: {name: train-store}
spec:
  replicas: 1
  strategy: {type: Recreate} # never two at one address
  selector: {matchLabels: {app: train-store}}
  template:
    metadata: {labels: {app: train-store}}
    spec:
      tolerations:
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
      containers:
        - name: store
          image: your-image
          command: [aiocoll, store, --host, "::", --port, "29500"]
          env: [{name: AIOCOLL_TOKEN, valueFrom: {secretKeyRef: {name: train, key: token}}}]
          resources: {requests: {cpu: 100m, memory: 256Mi}} # or it would be the first pod to be evicted
---
# Not headless: the job looks for a new store at the IP address of the old one.
apiVersion: v1
kind: Service
metadata: {name: train-store}
spec:
  selector: {app: train-store}
  ports: [{port: 29500}]
