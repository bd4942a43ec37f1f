"""The size limits on input, which docs/inputs.md lists."""

MAX_COLUMNS = 10_000
MAX_CELL_CHARACTERS = 131_072
MAX_LINE_CHARACTERS = 2**22
MAX_RECORD_BYTES = 2**26  # of a TFRecord, which may hold an encoded image
MAX_CLASSES = 2000
MAX_TARGET_VALUES = 2**28  # rows × targets, of regression and multi-label tasks
MAX_LABEL_COUNTS = 50_000_000  # clients × classes
MAX_PIXELS = 2**27  # of an image file
MAX_IMAGE_VALUES = 2**24  # of an image as it is stored
MAX_EXPANSION, FREE_EXPANSION_BYTES = 500, 2**28
