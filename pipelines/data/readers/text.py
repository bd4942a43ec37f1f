# FORWARD
from pipelines.data.readers.files import choose_encoding as choose_encoding  # FORWARD
from pipelines.data.readers.files import text_lines as text_lines  # FORWARD
