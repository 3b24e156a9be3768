"""Bounds on what a file may claim. Each is far above real use, and checked before memory is spent."""

MIB = 1 << 20

SAFETENSORS_HEADER_BYTES = 32 * MIB
GGUF_HEADER_BYTES = 64 * MIB
SIDE_FILE_BYTES = 48 * MIB
YAML_BYTES = MIB // 4
TENSORS = 100_000
DIMENSIONS = 8
METADATA_KEYS = 65_536
TOKENS = 4_000_000
