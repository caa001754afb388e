# A spec, and the records that version 0.1.0 stored for it. Never change this file; add another.
spec:
  model: a/b
  servedName: chat
  accelerator: ascend
  ascend:
    generation: A3
  engineArgs:
  - --additional-config
  - '{"a": 1}'
  env:
  - name: A
    value: b
  resources:
    limits:
      memory: 64Gi
  weights:
    hostPath: /data
    subPath: b
  network:
    host: true
  decode:
    tensorParallel: 4
    dataParallel: 8
    nodes: 2
    engineArgs:
    - --additional-config
    - '{"b": 2}'
    podTemplate:
      spec:
        nodeSelector:
          pool: npu
records:
- apiVersion: apps/v1
  kind: ControllerRevision
  metadata:
    name: chat-prefill-97bc2fef
    namespace: ns
    labels:
      app.kubernetes.io/managed-by: kvbaton
      kvbaton.io/deployment: chat
      kvbaton.io/role: prefill
      kvbaton.io/revision: 97bc2fef
      kvbaton.io/admitted: 'true'
    ownerReferences:
    - apiVersion: kvbaton.io/v1alpha1
      kind: ModelDeployment
      name: chat
      uid: first
      controller: true
    annotations:
      kvbaton.io/notes: '{"defaultImage":"ascend-a3","passed":{"time":1000060.0,"codec":"c8"}}'
  revision: 1
  data:
    spec:
      model: a/b
      servedName: chat
      engineArgs:
      - --additional-config
      - '{"a": 1}'
      env:
      - name: A
        value: b
      resources:
        limits:
          memory: 64Gi
      weights:
        hostPath: /data
        subPath: b
      network:
        host: true
      ascend:
        generation: A3
      accelerator: ascend
      image: localhost/kvbaton-ascend-a3:0.1.0
- apiVersion: apps/v1
  kind: ControllerRevision
  metadata:
    name: chat-decode-96b28ebb
    namespace: ns
    labels:
      app.kubernetes.io/managed-by: kvbaton
      kvbaton.io/deployment: chat
      kvbaton.io/role: decode
      kvbaton.io/revision: 96b28ebb
      kvbaton.io/admitted: 'true'
    ownerReferences:
    - apiVersion: kvbaton.io/v1alpha1
      kind: ModelDeployment
      name: chat
      uid: first
      controller: true
    annotations:
      kvbaton.io/notes: '{"defaultImage":"ascend-a3","passed":{"time":1000060.0,"codec":"c8"},"probe":{"pair":"97bc2fef-96b28ebb-c8","time":1000060.0,"result":{"prefill":"chat-prefill-97bc2fef-0-0","decode":"chat-decode-96b28ebb-0-0","verdict":"pass","reason":null,"transport":"tcp","codec":"c8","tokens":330,"wire_bytes":53,"raw_bytes":100,"bytes_per_second":1000000000.0,"codec_error":0.01,"logprob_gap":null},"failures":0}}'
  revision: 1
  data:
    spec:
      model: a/b
      servedName: chat
      decode:
        tensorParallel: 4
        dataParallel: 8
        nodes: 2
        podTemplate:
          spec:
            nodeSelector:
              pool: npu
      engineArgs:
      - --additional-config
      - '{"a": 1, "b": 2}'
      env:
      - name: A
        value: b
      resources:
        limits:
          memory: 64Gi
      weights:
        hostPath: /data
        subPath: b
      network:
        host: true
      ascend:
        generation: A3
      accelerator: ascend
      image: localhost/kvbaton-ascend-a3:0.1.0
