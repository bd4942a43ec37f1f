"""What a model predicts. Each task is one file here, and one line in `registry.py`.

Importing a module of this folder imports neither TensorFlow nor NumPy, except for `histogram`.
"""
