# Runs train.py as four ranks, a pod each. It needs your image, and a Secret "train" with a random "token".
apiVersion: v1
kind: Service
metadata: {name: train}
spec: {clusterIP: None, publishNotReadyAddresses: true, selector: {job-name: train}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: train
          image: your-image
          command: [sh, -c, "RANK=$JOB_COMPLETION_INDEX exec python train.py"]
          env:
            - {name: WORLD_SIZE, value: "4"}
            - {name: MASTER_ADDR, value: train-0.train}
            - {name: MASTER_PORT, value: "29500"}
            - {name: AIOCOLL_TOKEN, valueFrom: {secretKeyRef: {name: train, key: token}}}
