"""What kind of cache each role keeps."""

# Names a scale file, or a checkpoint's folder. A decode engine on a CPU keeps a C8 cache only when it is set.
SCALES_VARIABLE = "KVBATON_C8_SCALES"

# ModelSlim's list of a checkpoint's tensors and their quantization, which vllm-ascend goes by.
DESCRIPTION = "quant_model_description.json"
