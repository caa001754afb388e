"""Specs that pydantic and a real API server must judge alike. Each is laid over `{model: a/b}`."""

import yaml

from kvbaton.spec.owned import MAX_ARGS

_TARGETS = "firstToken: 1.5m, tokenGap: 0.05s"
_SCALED = f"decode: {{maxReplicas: 4}}, {_TARGETS}"

GOOD = [
    "{}",
    "{prefill: null, engineArgs: null, podTemplate: {spec: null}}",
    "{model: 'modèles/小 small', servedName: 'my model $(HOME); ls'}",
    "{engineArgs: [--max-model-len, 4096, --seed, -1, --gpu-memory-utilization, '0.9', --x=a b, '', -]}",
    """{engineArgs: [--additional-config, '{"a": 1}'], decode: {engineArgs: [--additional-config.b, 2]}}""",
    "{engineArgs: [--enable-expert-parallel, -ep, --distributed-executor-backend, mp, -dc, -O3, -cc.mode=0]}",
    "{engineArgs: [--model-impl, --config-format, --grpc-port, --prefill-schedule-interval]}",
    '{env: [{name: A, value: 1}, {name: b.c, value: "x\\ny"}, {name: EMPTY}], decode: {env: [{name: A}]}}',
    "{env: [{name: A, valueFrom: {secretKeyRef: {name: s, key: k, optional: true}}}]}",
    "{resources: {requests: {cpu: 2, memory: 1.5Gi}, limits: {cpu: '2.5', rdma/hca: 0}}, sharedMemory: 1024}",
    "{sharedMemory: 0.5Gi, router: {resources: {limits: {cpu: 100m}}, serviceType: NodePort, replicas: 64}}",
    "{weights: {hostPath: /data, subPath: a..b/c}}",
    "{weights: {persistentVolumeClaim: a.b-c, tokenSecret: {name: hub, key: .token}}}",
    "{weights: {subPath: ''}}",
    "{draftWeights: {hostPath: /a, subPath: b}, decode: {engineArgs: [-sc.method=eagle3]}}",
    "{deterministic: true, decode: {kvCache: c8, extraConnectors: []}}",
    "{hiddenStates: {layers: [0, 30, 2], path: /states}}",
    "{hiddenStates: {layers: [1], persistentVolumeClaim: a, path: .}, decode: {pipelineParallel: 2}}",
    "{router: {split: auto, maxQueue: 0}, kvTransfer: {codec: auto}}",
    "{router: {split: auto, maxQueue: 65536}, decode: {kvCache: c8, extraConnectors: [{name: Pool}]}}",
    "{router: {split: auto}, kvTransfer: {connector: upstream, codec: auto}}",
    "{router: {split: never}, kvTransfer: {codec: auto}}",
    "{hiddenStates: {layers: [1], path: a}, kvTransfer: {codec: auto}}",
    "{decode: {kvCache: c8}}",
    "{decode: {kvCache: c8, kvScales: {persistentVolumeClaim: a, path: 'b/c d.safetensors'}}}",
    "{decode: {kvCache: c8, kvScales: {path: /etc/../scales}}, accelerator: cpu}",
    "{image: 'registry.example.com:5000/a/b@sha256:00', imagePullSecrets: [{name: a}]}",
    "{network: {host: true, interface: bond0.10}, scheduling: {gang: volcano, queue: default}}",
    "{decode: {tensorParallel: 16, nodes: 2, executor: ray}, prefill: {dataParallel: 4, nodes: 2}}",
    "{decode: {tensorParallel: 4, dataParallel: 2, nodes: 4}}",
    "{prefill: {tensorParallel: 8, pipelineParallel: 2, nodes: 2}, decode: {pipelineParallel: 3, nodes: 3}}",
    "{kvTransfer: {connector: upstream}, prefill: {pipelineParallel: 2}}",
    "{kvTransfer: {connector: upstream}, engineArgs: [-dcp, 2], prefill: {engineArgs: [-pcp, 2]}}",
    "{decode: {maxSurge: 0, strategy: Recreate}, prefill: {maxSurge: 0, maxUnavailable: 1}}",
    "{decode: {tensorParallel: 8}}",
    "{decode: {tensorParallel: 16}, ascend: {generation: A3, resourceName: huawei.com/ascend-1980}}",
    "{decode: {tensorParallel: 32}, accelerator: cuda}",
    "{prefill: {tensorParallel: 32}, router: {split: never}}",
    "{kvTransfer: {connector: upstream}, decode: {tensorParallel: 2}, router: {split: never}}",
    "{kvTransfer: {connector: upstream}, prefill: {tensorParallel: 4}, decode: {tensorParallel: 2}}",
    "{kvTransfer: {connector: upstream, transport: tcp}, accelerator: cuda, decode: {tensorParallel: 2}}",
    "{prefill: {extraConnectors: [{name: Pool, module: a.b, kvRole: kv_both, config: {a: [1, {b: c}]}}]}}",
    "{podTemplate: {metadata: {labels: {a: b}}, spec: {priority: 5, hostIPC: no, containers: [{name: x}]}}}",
    "{autoscaling: {decode: {maxReplicas: 4}, firstToken: 2s, tokenGap: 50ms}}",
    f"{{autoscaling: {{prefill: {{minReplicas: 2, maxReplicas: 2}}, {_TARGETS}, maxDevices: 3}}}}",
    f"{{autoscaling: {{decode: {{maxReplicas: 9}}, {_TARGETS}, maxDevices: 1}}, router: {{split: never}}}}",
    f"{{autoscaling: {{decode: {{maxReplicas: 9}}, {_TARGETS}, maxDevices: 2}}, decode: {{replicas: 5}}}}",
    "{tracing: {endpoint: 'http://collector.monitoring:4317', samplePercent: 0}, logFormat: json}",
    "{tracing: {endpoint: 'https://[fd00::1]:4318/otlp/v1/traces', protocol: http/protobuf}}",
]

# Each with the path, and words that both must say. The API server has words of its own for limits and types.
BAD = [
    ("{model: ''}", "spec.model", "names no model"),
    ("{model: '  '}", "spec.model", "names no model"),
    ("{model: --help}", "spec.model", "names no model"),
    ('{model: "a/b\\n"}', "spec.model", "names no model"),
    ('{servedName: "a\\u00a0b"}', "spec.servedName", "is no name"),
    ("{model: null}", "spec.model", "equired"),
    ("{accelerator: tpu}", "spec.accelerator", "ascend"),
    ("{decode: {replicas: 0}}", "spec.decode.replicas", "greater than or equal to 1"),
    ("{decode: {nodes: 0}}", "spec.decode.nodes", "greater than or equal to 1"),
    ("{decode: {dataParallel: 0, nodes: 2}}", "spec.decode.dataParallel", "greater than or equal to 1"),
    ("{prefill: {tensorParallel: -2}}", "spec.prefill.tensorParallel", "greater than or equal to 1"),
    ("{prefill: {maxSurge: -1}}", "spec.prefill.maxSurge", "greater than or equal to 0"),
    ("{router: {replicas: 65}}", "spec.router.replicas", "less than or equal to 64"),
    ("{router: {maxQueue: -1}}", "spec.router.maxQueue", "greater than or equal to 0"),
    ("{router: {maxQueue: 65537}}", "spec.router.maxQueue", "less than or equal to 65536"),
    ("{router: {split: sometimes}}", "spec.router.split", "auto"),
    ("{router: {split: auto}, deterministic: true}", "spec", "router.split always"),
    ("{router: {split: auto}, hiddenStates: {layers: [1], path: a}}", "spec", "router.split always"),
    ("{router: {split: auto}, prefill: {tensorParallel: 16}}", "spec", "prefill pod would need more"),
    ("{router: {split: auto}, kvTransfer: {connector: upstream, transport: tcp}}", "spec", "no tcp"),
    ("{kvTransfer: {codec: auto}, deterministic: true}", "spec", "depend on the link's speed"),
    ("{kvTransfer: {codec: auto}, decode: {kvCache: c8}}", "spec", "c8 needs kvTransfer.codec c8"),
    ("{drainSeconds: 0}", "spec.drainSeconds", "greater than or equal to 1"),
    ("{sharedMemory: 0}", "spec.sharedMemory", "must be more than 0"),
    ("{sharedMemory: 0.0Gi}", "spec.sharedMemory", "must be more than 0"),
    ("{sharedMemory: 16GB}", "spec.sharedMemory", "16Gi"),
    ("{resources: {limits: {cpu: -1}}}", "spec.resources.limits.cpu", ""),
    ("{router: {resources: {requests: {memory: lots}}}}", "spec.router.resources.requests.memory", "amount"),
    ("{decode: {kvCache: fp8}}", "spec.decode.kvCache", "c8"),
    ("{decode: {kvCache: c8}, kvTransfer: {codec: none}}", "spec", "c8 needs kvTransfer.codec c8"),
    ("{decode: {kvCache: c8}, accelerator: cuda}", "spec", "no attention kernel on cuda"),
    ("{decode: {kvScales: {path: a}}}", "spec.decode", "kvScales needs kvCache c8"),
    ("{decode: {kvCache: c8, kvScales: {hostPath: /a}}}", "spec.decode.kvScales.path", "equired"),
    ("{decode: {kvCache: c8, kvScales: {path: ''}}}", "spec.decode.kvScales.path", "names no file"),
    ("{decode: {kvCache: c8, kvScales: {hostPath: /a, path: ../b}}}", "spec.decode.kvScales", "relative"),
    ("{decode: {kvCache: c8, kvScales: {hostPath: /a, path: /b}}}", "spec.decode.kvScales", "relative"),
    (
        "{decode: {kvCache: c8, kvScales: {hostPath: /a, persistentVolumeClaim: b, path: c}}}",
        "spec.decode.kvScales",
        "not both",
    ),
    ("{prefill: {kvCache: auto}}", "spec.prefill.kvCache", "field"),
    ("{decode: {dataParallel: 3, tensorParallel: 2, nodes: 2}}", "spec.decode", "dataParallel must be a mul"),
    (
        "{prefill: {tensorParallel: 3, nodes: 2}}",
        "spec.prefill",
        "x dataParallel must be a multiple of nodes",
    ),
    ("{decode: {pipelineParallel: 0}}", "spec.decode.pipelineParallel", "greater than or equal to 1"),
    ("{decode: {pipelineParallel: 3, nodes: 2}}", "spec.decode", "must be a multiple of nodes"),
    ("{prefill: {tensorParallel: 8, pipelineParallel: 2}}", "spec", "prefill pod would need more than the 8"),
    ("{kvTransfer: {connector: upstream}, decode: {pipelineParallel: 2}}", "spec", "on prefill only"),
    ("{engineArgs: [--seed, 1, --decode-context-parallel-size, 2]}", "spec", "connector to upstream"),
    ("{prefill: {engineArgs: [-pcp=2]}}", "spec", "prefill.engineArgs asks for context parallelism"),
    ("{decode: {engineArgs: [-dcp, 2]}}", "spec", "decode.engineArgs asks for context parallelism"),
    ("{decode: {maxSurge: 0}}", "spec.decode", "cannot both be 0"),
    ("{decode: {tensorParallel: 16}}", "spec", "decode pod would need more than the 8 NPUs of an A2"),
    ("{accelerator: ascend, ascend: {generation: A3}, prefill: {dataParallel: 32}}", "spec", "prefill.nodes"),
    ("{router: {split: never}, decode: {extraConnectors: [{name: Pool}]}}", "spec", "without connectors"),
    ("{kvTransfer: {connector: nixl}}", "spec.kvTransfer.connector", "upstream"),
    ("{kvTransfer: {connector: upstream}, decode: {kvCache: c8}}", "spec", "cannot fill a C8 cache"),
    ("{kvTransfer: {connector: upstream}, decode: {tensorParallel: 2}}", "spec", "at least decode.tensorP"),
    ("{kvTransfer: {connector: upstream, transport: tcp}}", "spec", "has no tcp transport"),
    (
        "{kvTransfer: {connector: upstream}, prefill: {tensorParallel: 3}, decode: {tensorParallel: 2}}",
        "spec",
        "a multiple of the other's",
    ),
    ("{decode: {extraConnectors: [{config: {}}]}}", "spec.decode.extraConnectors[0].name", "equired"),
    ("{decode: {extraConnectors: [{name: a b}]}}", "spec.decode.extraConnectors[0].name", "no Python name"),
    (
        "{decode: {extraConnectors: [{name: A, kv_role: b}]}}",
        "spec.decode.extraConnectors[0].kv_role",
        "field",
    ),
    ("{weights: {hostPath: /a, persistentVolumeClaim: b}}", "spec.weights", "not both"),
    ("{deterministic: true, router: {split: never}}", "spec", "router.split always"),
    ("{deterministic: true, kvTransfer: {connector: upstream}}", "spec", "connector kvbaton"),
    ("{deterministic: true, prefill: {extraConnectors: [{name: Pool}]}}", "spec", "earlier requests"),
    ("{deterministic: true, decode: {extraConnectors: [{name: Pool}]}}", "spec", "earlier requests"),
    ("{draftWeights: {subPath: a}}", "spec.draftWeights", "set persistentVolumeClaim or hostPath"),
    ("{draftWeights: {hostPath: /a, subPath: ../b}}", "spec.draftWeights.subPath", "relative path"),
    ("{hiddenStates: {layers: [1]}}", "spec.hiddenStates.path", "equired"),
    ("{hiddenStates: {layers: [], path: a}}", "spec.hiddenStates.layers", "at least 1"),
    ("{hiddenStates: {layers: [7, 7], path: a}}", "spec.hiddenStates.layers", "7"),
    ("{hiddenStates: {layers: [-1], path: a}}", "spec.hiddenStates.layers[0]", "greater than or equal to 0"),
    ("{hiddenStates: {layers: [1], path: /a, hostPath: /b}}", "spec.hiddenStates", "relative"),
    ("{hiddenStates: {layers: [1], path: a}, router: {split: never}}", "spec", "router.split always"),
    (
        "{hiddenStates: {layers: [1], path: a}, kvTransfer: {connector: upstream}}",
        "spec",
        "connector kvbaton",
    ),
    ("{hiddenStates: {layers: [1], path: a}, prefill: {pipelineParallel: 2}}", "spec", "several stages"),
    (
        "{hiddenStates: {layers: [1], path: a}, prefill: {extraConnectors: [{name: Pool}]}}",
        "spec",
        "remove prefill.extraConnectors",
    ),
    (f"{{autoscaling: {{{_TARGETS}}}}}", "spec.autoscaling", "give prefill or decode"),
    ("{autoscaling: {decode: {maxReplicas: 4}, tokenGap: 1s}}", "spec.autoscaling.firstToken", "equired"),
    (
        f"{{autoscaling: {{decode: {{minReplicas: 2}}, {_TARGETS}}}}}",
        "spec.autoscaling.decode.maxR",
        "equired",
    ),
    (
        f"{{autoscaling: {{decode: {{minReplicas: 0, maxReplicas: 2}}, {_TARGETS}}}}}",
        "spec.autoscaling.decode.minReplicas",
        "greater than or equal to 1",
    ),
    (
        f"{{autoscaling: {{prefill: {{minReplicas: 3, maxReplicas: 2}}, {_TARGETS}}}}}",
        "spec.autoscaling.prefill",
        "cannot be above maxReplicas",
    ),
    *(
        (
            f"{{autoscaling: {{decode: {{maxReplicas: 4}}, firstToken: 2s, tokenGap: {gap}}}}}",
            "spec.autoscaling.tokenGap",
            words,
        )
        for gap, words in (
            ("'50'", "such as 50ms"),
            ("50 ms", "such as 50ms"),
            ("-1s", "such as 50ms"),
            ("0.0ms", "more than 0"),
            ("0.05", ""),
        )
    ),
    (f"{{autoscaling: {{{_SCALED}, maxDevices: 1}}}}", "spec", "raise autoscaling.maxDevices"),
    (
        f"{{autoscaling: {{{_SCALED}, maxDevices: 6}}, prefill: {{replicas: 3, tensorParallel: 2}}}}",
        "spec",
        "raise autoscaling.maxDevices",
    ),
    (
        f"{{autoscaling: {{prefill: {{maxReplicas: 2}}, {_TARGETS}}}, router: {{split: never}}}}",
        "spec",
        "remove autoscaling.prefill",
    ),
    ("{tracing: {samplePercent: 5}}", "spec.tracing.endpoint", "equired"),
    ("{tracing: {endpoint: 'collector:4317'}}", "spec.tracing.endpoint", "such as http://"),
    ("{tracing: {endpoint: 'http://a:65536'}}", "spec.tracing.endpoint", "such as http://"),
    ("{tracing: {endpoint: 'http://a b'}}", "spec.tracing.endpoint", "such as http://"),
    ("{tracing: {endpoint: 'http://a', protocol: http}}", "spec.tracing.protocol", "http/protobuf"),
    ("{tracing: {endpoint: 'http://a', samplePercent: 101}}", "spec.tracing.samplePercent", "100"),
    ("{logFormat: JSON}", "spec.logFormat", "json"),
    ("{weights: {subPath: a}}", "spec.weights", "subPath needs"),
    ("{weights: {hostPath: data}}", "spec.weights.hostPath", "must start with /"),
    ("{weights: {hostPath: /a, subPath: b/..}}", "spec.weights.subPath", "relative path"),
    ("{weights: {hostPath: /a, subPath: /b}}", "spec.weights.subPath", "relative path"),
    (
        "{weights: {persistentVolumeClaim: My_Claim}}",
        "spec.weights.persistentVolumeClaim",
        "no Kubernetes name",
    ),
    ("{apiKeySecret: {name: a}}", "spec.apiKeySecret.key", "equired"),
    ("{apiKeySecret: {name: a, key: 'b c'}}", "spec.apiKeySecret.key", "no key of a Secret"),
    ('{imagePullSecrets: [{name: "a\\n"}]}', "spec.imagePullSecrets[0].name", "no Kubernetes name"),
    ("{decode: {image: 'a b'}}", "spec.decode.image", "names no image"),
    ("{network: {interface: 'eth0,eth1'}}", "spec.network.interface", "such as eth0"),
    ("{network: {interface: abcdefghijklmnop}}", "spec.network.interface", "15"),
    ("{network: {host: maybe}}", "spec.network.host", "must be"),
    ("{ascend: {resourceName: Ascend910}}", "spec.ascend.resourceName", "no resource's name"),
    ("{env: [{name: KVBATON_SECRET, value: a}]}", "spec.env[0].name", "is set by kvbaton itself"),
    ("{decode: {env: [{name: A}, {name: 1A}]}}", "spec.decode.env[1].name", "no variable's name"),
    ("{env: [{name: A}, {name: A}]}", "spec.env", "A"),
    ('{env: [{name: A, value: "a\\0"}]}', "spec.env[0].value", "NUL"),
    ("{env: [{name: A, value: b, valueFrom: {fieldRef: {}}}]}", "spec.env[0]", "not both"),
    ("{env: {A: b}}", "spec.env", ""),
    ("{podTemplate: {nodeSelector: {a: b}}}", "spec.podTemplate", "only metadata and spec"),
    ("{router: {podTemplate: {tolerations: []}}}", "spec.router.podTemplate.tolerations", "must be"),
    ("{decode: {podTemplate: {spec: []}}}", "spec.decode.podTemplate.spec", "must be"),
    ("{engineArgs: [seed, 1]}", "spec.engineArgs", "follows no flag"),
    ("{engineArgs: [1]}", "spec.engineArgs", "follows no flag"),
    ("{engineArgs: [--seed 1]}", "spec.engineArgs", "items"),
    ('{engineArgs: [--x, "a\\0"]}', "spec.engineArgs", ""),
    ("{engineArgs: [--x, --]}", "spec.engineArgs", "cannot be passed to vLLM"),
    ("{engineArgs: [--x, {a: 1}]}", "spec.engineArgs[1]", ""),
    ("{prefill: {engineArgs: [-tp, 2]}}", "spec.prefill.engineArgs", "set prefill.tensorParallel"),
    ("{decode: {engineArgs: [--data_parallel_size=2]}}", "spec.decode.engineArgs", "decode.dataParallel"),
    ("{engineArgs: [--seed, 1, --master-addr, a]}", "spec.engineArgs", "decode.nodes"),
    (f"{{engineArgs: [{'--x, ' * (MAX_ARGS + 1)}]}}", "spec.engineArgs", str(MAX_ARGS)),
]

# Every flag of vLLM's that kvbaton owns, and its short form.
OWNED_FLAGS = """
    --model --host --port --tensor-parallel-size -tp --pipeline-parallel-size -pp
    --data-parallel-size -dp --data-parallel-size-local -dpl --data-parallel-rank -dpn
    --data-parallel-start-rank -dpr --data-parallel-address -dpa --data-parallel-rpc-port -dpp
    --data-parallel-backend -dpb --data-parallel-hybrid-lb --no-data-parallel-hybrid-lb -dph
    --data-parallel-external-lb --no-data-parallel-external-lb -dpe
    --data-parallel-multi-port-external-lb -dpm --data-parallel-supervisor-port
    --nnodes -n --node-rank -r --master-addr --master-port --kv-transfer-config --kv-events-config
    --api-key --uds --grpc --headless --ssl-certfile --ssl-keyfile --config
""".split()  # noqa: SIM905


def owned_spellings():
    """Abbreviated, with underscores in all or some places, and with a value or a key attached."""
    names = {"-t", "-n2", "-r1", *OWNED_FLAGS}
    for flag in (flag for flag in OWNED_FLAGS if flag.startswith("--")):
        for form in (flag[2:], flag[2:].replace("-", "_"), flag[2:].replace("-", "_", 1)):
            names |= {f"--{form[:end]}" for end in range(1, len(form) + 1)}
    return sorted(name + tail for name in names for tail in ("", "=2", ".key"))


def resource(fields, name="chat"):
    spec = {"model": "a/b"} | (yaml.safe_load(fields) if isinstance(fields, str) else fields)
    head = {"apiVersion": "kvbaton.io/v1alpha1", "kind": "ModelDeployment", "metadata": {"name": name}}
    return yaml.safe_dump(head | {"spec": spec}, sort_keys=False)
