"""What the operator, the router and the workers agree on in a cluster: labels, ports and control routes."""

# On every object that the operator makes, and on their pods.
MANAGED_BY, MANAGER = "app.kubernetes.io/managed-by", "kvbaton"
DEPLOYMENT = "kvbaton.io/deployment"  # the resource's name, shortened where it would not fit
ROLE = "kvbaton.io/role"  # prefill, decode or router

# On engines' pods and on the ControllerRevision that records what they were made from.
REVISION = "kvbaton.io/revision"
# "true" on a ControllerRevision once a probe through it has passed. Only then do its pods take traffic.
ADMITTED = "kvbaton.io/admitted"

# On engines' pods. Kubernetes sets the second; the pod with index 0 serves the engine's API.
ENGINE = "kvbaton.io/engine"
POD_INDEX = "apps.kubernetes.io/pod-index"

# Variables that the operator sets in pods.
POD_IP = "KVBATON_POD_IP"
NODE_RANK = "KVBATON_NODE_RANK"
API_KEY_VARIABLE = "KVBATON_API_KEY"
LOG_FORMAT_VARIABLE = "KVBATON_LOG_FORMAT"  # text or json

ENGINE_PORT_NAME = "engine"
# An engine owns this many ports from its API's own upward: the API, the control port, then its rendezvous.
ENGINE_PORTS = 8

ROUTER_PORT = 8000
ROUTER_CONTROL_PORT = 8001

# On a worker's control port and on the router's.
HEALTH_PATH = "/health"
READY_PATH = "/ready"

# A stopping pod keeps serving for this long, since routers and Services hear of its end a little later.
SETTLE_SECONDS = 5

# Starts the last line that a failing pod prints, which is then its cause in the resource's status.
ERROR_PREFIX = "kvbaton: error: "

# By default, the requests that may wait in a router for room on decode.
MAX_QUEUE = 128
# The most that may be asked for. Each holds a connection and its body while it waits.
LONGEST_QUEUE = 65536
