"""Recording a loop that is not Keras's: one's own, Lightning's or Hugging Face's."""
