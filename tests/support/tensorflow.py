"""TFLite files that TensorFlow's own converter writes."""

import tensorflow as tf

from support.rows import Row, shapes_of


def write(path, functions, holder=None, **settings):
    """`functions` are concrete ones, `holder` owns their variables, and `settings` are the converter's attributes."""
    converter = tf.lite.TFLiteConverter.from_concrete_functions(functions, holder)
    for name, value in settings.items():
        setattr(converter, name, value)
    path.write_bytes(converter.convert())
    return path


def traced(function, *specs):
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def written(ops, function, *inputs, saved=False, settings=None, **checks):
    """A row whose file is `function`, traced on the types and shapes of `inputs`. `saved` goes by a SavedModel."""

    def make(path, runs):
        specs = [tf.TensorSpec(shape, x.dtype, f"x{i}") for i, (shape, x) in enumerate(zip(shapes_of(runs), runs[0]))]
        return write(
            path,
            [traced(lambda *inputs: function(*inputs), *specs)],
            tf.Module() if saved else None,
            **(settings or {}),
        )

    return Row(ops, make, inputs, **checks)
