# FORWARD
from keras_models.preprocessing.tokenizer import ByteTokenizer as ByteTokenizer  # FORWARD
from keras_models.preprocessing.tokenizer import BytePairTokenizer as BytePairTokenizer  # FORWARD
from keras_models.preprocessing.tokenizer import byte_letters as byte_letters  # FORWARD
