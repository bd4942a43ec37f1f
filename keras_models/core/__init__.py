"""A Keras model as a pure function of its weights, and the types that it works on."""
