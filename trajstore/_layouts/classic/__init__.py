"""keras_gtar's own layout: one plain member a tensor."""
