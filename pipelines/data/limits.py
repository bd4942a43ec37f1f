"""How large input may be. docs/data.md states these."""

MOST_COLUMNS = 10_000
MOST_CELL_CHARACTERS = 131_072
MOST_LINE_CHARACTERS = 2**22
MOST_RECORD_BYTES = 2**26  # of a TFRecord, which may hold an encoded image
MOST_CLASSES = 2000
MOST_LABEL_COUNTS = 50_000_000  # clients × classes
MOST_PIXELS = 2**27  # of an image file
MOST_IMAGE_VALUES = 2**24  # of an image as it is stored
MOST_EXPANSION, FREE_EXPANSION_BYTES = 500, 2**28
