"""The latest training states, each in a file of its own beside the archive.

An optimizer's slots are twice the size of the weights and compress worse, so keeping them with
every frame would triple a history. Each file is a small archive with one exact frame, which has the
id of the frame that it belongs to. Frozen weights that the archive holds exactly are left out.
"""
