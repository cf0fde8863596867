"""Wrote format-1-measured.tar and dataset-1/. Both stay as they are."""

import tensorflow as tf

import trajstore
from tests.support import arrays

frames = arrays.drifting(3, shapes={"w": (200,)})
arrays.write("format-1-measured.tar", [frame | {"same": [3.0, 4.0]} for frame in frames], "x")
dataset = tf.data.Dataset.range(3).map(lambda i: (i, {"rows": tf.ragged.range([i, 1])}))
trajstore.save_dataset(dataset, "dataset-1", "GZIP", lambda i, _: i % 2)
