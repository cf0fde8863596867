# The tiers between quick and full. Each area has its tests, and installs only what they need.
# tests/run sources this; the programs' installers are in install_full.sh.

add_packages() { uv_install .venv --constraints $locks/tests.txt "$@"; }

tests_of_torch() {
  echo tests/frameworks/{torch,torch_distributed,test_flax.py} tests/trainers/{torch,own_loop} \
    tests/checkpoints/torch
}
install_torch() {
  install_torch_itself
  install_project test,lightning,peft,flax
  add_packages optax optuna torchdata trl sentence-transformers deepspeed bitsandbytes torchao
  install_seaweedfs
}

tests_of_keras() { echo tests/trainers/keras; }
install_keras() {
  install_torch_itself # Keras is tested on all three backends
  install_project test,jax
  add_packages keras-tuner optuna tensorboard
}

tests_of_ray() { echo tests/trainers/ray; }
install_ray() {
  install_project test,ray
  install_seaweedfs
}

tests_of_storage() { echo tests/storage; }
install_storage() {
  install_project test
  add_packages 'moto[s3]' flask flask-cors pyftpdlib huggingface_hub
  install_seaweedfs
}

tests_of_viewer() { echo tests/viewer; }
install_viewer() {
  install_project test
  add_packages playwright marionette_driver
  install_chromium
  install_firefox
}

tests_of_codec() { echo tests/formats/codec; }
install_codec() {
  install_project test,gtar # which has setuptools and wheel
  install_arm
}

tests_of_windows() { echo tests/test_windows.py; }
install_windows() {
  install_project test
  install_python_for_windows
}

tests_of_gpu() { echo tests/trainers/torch/test_killed.py; }
install_gpu() {
  install_torch_itself
  install_project test,lightning,peft
}
start_on_gpu() {
  .venv/bin/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU.")'
  .venv/bin/python -m benchmarks capture
  export TRAJSTORE_TEST_DEVICE=cuda
}
