"""A repair for TensorFlow 2.14 when it is first imported inside absl's `app.run`."""

from tensorflow.python.eager import context


def repair_eager_mode() -> None:
    """Imported so, TensorFlow makes its context before it turns eager. `tf.init_scope` then
    can't find its way out of a function, and Keras builds graphs of the first version."""
    switches = context.context().context_switches
    if context.executing_eagerly() and not switches.stack:
        switches.push(
            is_building_function=False, enter_context_fn=context.eager_mode, device_stack=None
        )
