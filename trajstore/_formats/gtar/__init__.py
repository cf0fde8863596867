"""keras_gtar's layout, one plain member a tensor, and the containers that gtar puts it in."""
