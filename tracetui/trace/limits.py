"""What a reader accepts. The writer splits or shortens what it can to stay inside these."""

FRAME_BYTES = 32 << 20  # one chunk, decompressed
NESTING = 8
CONTAINER_LENGTH = 1024  # one msgpack array or map; anything longer is a packed column
CHUNK_VALUES = 1 << 16  # msgpack values in one chunk
TEXT_LENGTH = 4096  # characters
DIMENSIONS = 255
ROWS = 4096  # of one steps chunk or index page
PART_ITEMS = 1 << 19  # records plus slots
PART_SKETCHES = 1 << 14
TABLE_ENTRIES = 1 << 18  # texts, or shapes, of one layout
STEP_ITEMS = 1 << 25
STEP_PARTS = 1 << 16
WORLD_SIZE = 1 << 20
PART_KERNELS = 1 << 19
TENSOR_BYTES = 1 << 30
TENSOR_PIECE_BYTES = 4 << 20
KEPT_TENSORS = 100_000
CALL_BYTES = 8 << 20  # the JSON of all calls in one replays chunk
CALL_NESTING = 16
