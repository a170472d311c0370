"""A small click model in Keras, on recore's layer and on Keras's own."""
