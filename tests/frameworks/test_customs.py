from trajstore._frameworks.keras.customs import code_digest


def test_digest_of_a_layer_that_calls_super_goes_by_its_code_alone(keras):
    def make(units):
        class Block(keras.layers.Layer):
            def __init__(self):
                super().__init__()
                self.units = units

        return Block

    one, same, other = make(2), make(2), make(3)
    assert code_digest(one) == code_digest(same) != code_digest(other)
