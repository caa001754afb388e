"""vLLM's linear layers as this model uses them all: with no bias, and returning one tensor."""

from functools import partial

from vllm.model_executor.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear

column = partial(ColumnParallelLinear, bias=False, return_bias=False)
replicated = partial(ReplicatedLinear, bias=False, return_bias=False)
row = partial(RowParallelLinear, bias=False, return_bias=False)
