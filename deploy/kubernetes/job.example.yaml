# What a training pod needs: the label, the two variables and one named port for each local rank.
apiVersion: batch/v1
kind: Job
metadata:
  name: llama-ft
spec:
  template:
    metadata:
      labels:
        gradwatch: "true"
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: your-training-image
          command: [torchrun, --standalone, --nproc-per-node=2, train.py]
          env:
            - name: GRADWATCH_METRICS_HOST
              value: 0.0.0.0
            - name: GRADWATCH_RUN
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/job-name']
          ports:
            - {name: gradwatch-0, containerPort: 19400}
            - {name: gradwatch-1, containerPort: 19401}
          resources:
            limits:
              nvidia.com/gpu: 2
